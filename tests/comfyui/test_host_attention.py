"""ComfyUI's own attention nodes through our schedule, and VSA beside the host's."""

from dataclasses import replace

import comfy_kitchen
import pytest
import torch
from sampling import ROUNDING, blocks, lean, needs, record, references, sample
from shards import devices, with_speeds
from support import CUT, DEVICE, error, identical

import h3lean
from h3lean import Sparse
from h3lean.backends import select
from h3lean.backends.interface import Attention
from h3lean.bench import in_comfyui, synthetic
from h3lean.geometry import Clip

CLIP = Clip(320, 288, 22)
VSA = Sparse("vsa", 0.2, "all", 0)


@pytest.fixture
def tensors():
    needs("comfy_extras.nodes_sparse_attention", "BlockSparseAttention")
    return synthetic.checkpoint(replace(synthetic.MINIATURE, gated=True), DEVICE)


@pytest.fixture
def fast(tensors):
    return in_comfyui.load(synthetic.in_float32(tensors), torch.float32)


def with_sparse_node(patcher, method="vsa", start_percent=0.0, **others):
    from comfy_extras.nodes_sparse_attention import BlockSparseAttention

    selection = {"selection": method, "keep_percent": 20}
    return BlockSparseAttention.execute(patcher, selection, start_percent, 1.0, **{"min_tokens": 0, **others})[0]


@pytest.fixture
def reference_kernel(monkeypatch):
    """The host's node runs only on CUDA in bf16. This lets all its own code run on Kitchen's reference kernel."""

    def chunked(chunks, tokens, heads, rope, norms, rope_eps, kmean, vscale, **options):
        q, k, v = torch.cat(list(chunks())).view(1, tokens, 3, heads, 128).unbind(2)
        comfy_kitchen.rms_rope_split_half_(q, k, rope, *norms, epsilon=rope_eps, rot_dim=96)
        with comfy_kitchen.use_backend("eager"):
            return comfy_kitchen.sol_attn(q, k, v, **options), q[0, 0], q[0, 0]

    def eligible(attn, x, rope, options, patch, index):
        return patch.dense_reason(options, len(x), index) is None

    if DEVICE.type == "cuda":
        pytest.skip("on a GPU, the benchmarks compare with the host's real kernel")
    monkeypatch.setattr(comfy_kitchen, "sol_attn_chunked", chunked)
    monkeypatch.setattr("comfy_extras.nodes_sparse_attention.h3_eligible", eligible)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "vsa"},
        {"method": "vsa", "start_percent": 0.3, "dense_blocks": "1"},
        {"method": "sla", "sink_conditioning": "exact_kv"},
        {"method": "sol-attn"},
    ],
    ids=str,
)
def test_the_hosts_sparse_node_runs_through_our_schedule_in_either_order(fast, reference_kernel, settings):
    expected = sample(with_sparse_node(fast, **settings), CLIP, 2)
    assert error(expected, sample(fast, CLIP, 2)) > 0.01
    for patcher in (lean(with_sparse_node(fast, **settings), **CUT), with_sparse_node(lean(fast, **CUT), **settings)):
        assert error(sample(patcher, CLIP, 2), expected) < 5 * ROUNDING
        assert settings["method"] in patcher.get_attachment("h3lean").report.text
        assert "Other patch" not in patcher.get_attachment("h3lean").report.text


def test_our_vsa_is_the_hosts_with_a_lora_on_the_gate_and_references(fast, tensors, reference_kernel):
    import comfy.sd

    lora = synthetic.lora(tensors, (*synthetic.LINEARS, "to_gate_compress"))
    adapted = comfy.sd.load_bypass_lora_for_models(fast, None, lora, 1, 0)[0]
    extras = {name: value for name, value in references().items() if "keyframes" not in name}
    expected = sample(with_sparse_node(adapted), CLIP, **extras)
    assert error(sample(patched := lean(adapted, sparse=VSA, **CUT), CLIP, **extras), expected) < 5 * ROUNDING
    assert "host's own code" not in record(patched).summary


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
def test_cuts_and_several_cards_change_no_bit_of_vsa(tensors, monkeypatch, kernels):
    with_speeds(monkeypatch)
    model = lean(in_comfyui.load(synthetic.as_stored(tensors), torch.bfloat16), kernels=kernels)
    expected = sample(lean(model, sparse=VSA, heads_per_group=4), CLIP)
    assert error(expected, sample(model, CLIP)) > 0.02
    assert identical(sample(lean(model, sparse=VSA, **CUT), CLIP), expected)
    for split in ("heads", "blocks"):
        assert identical(sample(with_sparse_node(lean(model, devices=devices(2), split=split)), CLIP), expected)


def test_a_gate_in_another_format_than_the_heads(tensors):
    mixed = {name: each.dequantize() if "gate" in name else each for name, each in tensors.items()}
    int8, other = (
        lean(in_comfyui.load(synthetic.as_stored(each), torch.bfloat16), sparse=VSA, **CUT) for each in (tensors, mixed)
    )
    assert error(sample(other, CLIP), sample(int8, CLIP)) < 0.06


def test_a_gate_and_its_method_go_together(fast, model):
    with pytest.raises(h3lean.UnsupportedError, match="trained for VSA, and sol would ignore its gate"):
        sample(lean(fast, sparse=Sparse()))
    with pytest.raises(h3lean.UnsupportedError, match="vsa needs a checkpoint with to_gate_compress"):
        sample(lean(model, sparse=VSA))
    with pytest.raises(h3lean.UnsupportedError, match="Model Sparse Attention node both replace"):
        sample(with_sparse_node(lean(fast, sparse=VSA)))


def test_the_hosts_own_backend_is_split_by_head(model):
    from comfy_extras.nodes_model_advanced import ModelAttentionBackend

    [chosen] = ModelAttentionBackend().patch(model, "pytorch attention")
    patched = lean(chosen, memory="lowest", heads_per_group=2)
    assert error(sample(patched), sample(chosen)) < ROUNDING
    assert "Attention: from Model Attention Backend" in (report := patched.get_attachment("h3lean").report.text)
    assert "Other patch" not in report


@pytest.mark.parametrize("chosen_by", ["node", "flag", "checkpoint"])
def test_our_int8_kernel_stands_in_for_kitchens(model, monkeypatch, chosen_by):
    from comfy.cli_args import args
    from comfy.ldm.modules import attention as host

    exact = select.exact_attention(select.Platform(DEVICE, torch.float32))
    monkeypatch.setattr(select, "int8_attention", lambda _: Attention("int8 (ours)", exact.run))
    if chosen_by == "node":
        model.set_model_optimized_attention(host.attention_comfy_kitchen_int8)
    elif chosen_by == "flag":
        monkeypatch.setattr(args, "use_ck_attention", True)
        monkeypatch.setattr(host, "optimized_attention", host.attention_comfy_kitchen_int8)
    else:
        needs("comfy.ldm.modules.attention", "ComfyAttention")
        blocks(model)[0].attn.comfy_attention.function = host.attention_comfy_kitchen_int8
    sample(patched := lean(model))
    assert "int8 (ours) for the INT8 backend" in patched.get_attachment("h3lean").report.text
