"""The places in which other packs' patches remember things."""

import importlib.util
import sys

import pytest
import torch

PACK = """
import functools, itertools, torch
CALLS = 0
class Counter:
    calls = 0
    def __call__(self): self._calls = getattr(self, "_calls", 0) + 1
    def on_its_class(self): Counter.calls += 1
def in_a_global():
    global CALLS
    CALLS += 1
def in_a_default(seen=[]): seen.append(1)
def in_a_tensor(kept=torch.zeros(3, 99)): kept.add_(1)
def in_an_iterator(count=itertools.count()): next(count)
def on_a_module(module): module.steps = getattr(module, "steps", 0) + 1
def through_a_helper(): (lambda: in_a_global())()
def nowhere(x=torch.ones(2)): return x * CALLS
on_an_instance, on_a_class = Counter(), Counter().on_its_class
on_the_model = functools.partial(on_a_module, torch.nn.Identity())
"""
PLACES = "in_a_global in_a_default in_a_tensor in_an_iterator through_a_helper on_an_instance on_a_class on_the_model"


@pytest.fixture
def pack(tmp_path, monkeypatch):
    import folder_paths

    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    (tmp_path / "cache.py").write_text(PACK)
    spec = importlib.util.spec_from_file_location(tmp_path.name, tmp_path / "cache.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", [*PLACES.split(), "nowhere"])
def test_a_trace_is_found_wherever_it_is_left(pack, name):
    from h3lean.hosts.comfyui.resuming.side_effects import memory_of

    options = [{"dit": {0: getattr(pack, name)}}, torch.tensor([float("nan")])]
    before = memory_of(options)
    getattr(pack, name)()
    assert before.packs == {"cache.py"}
    assert (memory_of(options) == before) == (name == "nowhere")


def test_forwards_and_hooks_of_other_packs_are_found_and_the_hosts_are_not(pack, model):
    from h3lean.hosts.comfyui.resuming.side_effects import attached_code

    network = model.model.diffusion_model
    assert attached_code(network) == []
    network.blocks[0].register_forward_hook(pack.in_a_global)
    network.blocks[1].attn.forward = pack.on_an_instance
    assert attached_code(network) == [pack.in_a_global, pack.on_an_instance]
