"""The loaders, whole pipelines, the image transformer, and torch.compile."""

import re
import weakref
from dataclasses import replace
from pathlib import Path

import av
import pytest
import torch
from diffusers import MiniMaxH3Blocks, MiniMaxH3ImageTransformer2DModel, MiniMaxH3Scheduler
from pipelines import checkpoint, write, write_repository
from support import CLIP, CUT, DEVICE, TEXT_TOKENS, error, frames_of, identical, randn

import h3lean
from benchmarks.full_size import in_fp8
from h3lean import UnsupportedError
from h3lean.bench import synthetic, synthetic_vae
from h3lean.bench.in_diffusers import inputs, load, twin
from h3lean.hosts.diffusers.transformer_files import load_stock_transformer
from h3lean.hosts.diffusers.vae_files import load_video_vae
from h3lean.sampling.schedule import Schedule
from h3lean.weights.formats import is_convrot

ROUNDING = 2e-5


@pytest.fixture
def model():
    return load(checkpoint(), torch.float32)


@pytest.fixture
def lean_blocks(monkeypatch):
    calls, add_block_ = [], Schedule.add_block_
    monkeypatch.setattr(Schedule, "add_block_", lambda *args: calls.append(add_block_(*args)))
    return calls


@torch.no_grad()
def run(model):
    return model(**{name: each.to(DEVICE) for name, each in inputs(model, CLIP, TEXT_TOKENS).items()}).to_tuple()


def test_the_script_in_the_manual(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    script = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    script = script.replace("width=864, height=480", "width=64, height=32").replace("steps=21", "steps=3")
    files = checkpoint("int8"), synthetic_vae.video_vae(synthetic_vae.MINIATURE)
    files += (synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO),)
    for name, tensors in zip(re.findall(r'\{MODELS\}/(.*?)"', script), files, strict=True):
        write(tmp_path / "ComfyUI" / "models" / name, tensors)
    write_repository(tmp_path / "MiniMaxAI" / "MiniMax-H3")
    monkeypatch.chdir(tmp_path)
    exec(script, names := {})
    assert frames_of("fox.mp4").shape == (124, 32, 64, 3)
    with av.open("fox.mp4") as container:
        assert len(container.streams.audio) == 1
    assert torch.equal(h3lean.load_latent("fox.h3latent").video, names["video"].cpu())
    assert "tokens in" in names["pipe"].transformer.h3lean.report


def test_a_file_saved_by_comfyuis_own_node_keeps_its_int8_weights_and_gate(tmp_path):
    tensors = checkpoint("int8", gated=True)
    saved = {f"model.diffusion_model.{name}": each for name, each in tensors.items()}
    loaded = h3lean.load_transformer(str(write(tmp_path / "模型 1.safetensors", saved)))
    assert is_convrot(loaded.transformer_blocks[1].attn.to_gate_compress.weight)
    assert identical(run(loaded), run(h3lean.optimize(load(tensors, loaded.dtype))))
    assert "host's own code" not in loaded.h3lean.report


@pytest.mark.parametrize("weights", ["int8", "bf16"])
def test_what_was_read_is_kept_as_a_weight_or_dropped_at_once(weights):
    alive, most = weakref.WeakSet(), []

    class Reading(dict):
        def __getitem__(self, name):
            tensor = super().__getitem__(name).clone()
            alive.add(tensor.untyped_storage())
            most.append(sum(each.nbytes() for each in alive))
            return tensor

    stored = synthetic.as_stored(synthetic.checkpoint(replace(synthetic.MINIATURE, blocks=12, weights=weights)))
    model = load_stock_transformer(Reading(stored), "cpu", torch.bfloat16)
    kept, whole = sum(each.nbytes() for each in alive), sum(each.nbytes for each in stored.values())
    assert len(model.transformer_blocks) == 12
    assert kept < 0.8 * whole  # the rest had to be reordered
    assert max(most) - kept < 0.1 * whole


def test_diffusers_own_folder(tmp_path):
    model = load(checkpoint(pruned=False), torch.float32)
    model.save_pretrained(tmp_path / "transformer")
    assert error(run(h3lean.load_transformer(tmp_path, dtype=torch.float32)), run(model)) < ROUNDING


def test_the_wrong_file_is_refused(tmp_path):
    tensors, path = checkpoint(), tmp_path / "model.safetensors"
    with pytest.raises(UnsupportedError, match="is H3's transformer, not H3's video VAE"):
        h3lean.load_vae(write(path, tensors))
    with pytest.raises(UnsupportedError, match="scheduler"):
        h3lean.load_transformer(path, step_cache=0.1)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UnsupportedError, match="cannot be read"):
        h3lean.load_transformer(path)
    with pytest.raises(UnsupportedError, match="has float8_e4m3fn weights"):
        h3lean.load_transformer(write(path, in_fp8(tensors)))
    del tensors["blocks.1.mlp.fc2.weight"]
    with pytest.raises(UnsupportedError, match=r"lacks transformer_blocks\.1\.ff\.net\.2"):
        h3lean.load_transformer(write(path, tensors))


def test_a_pipeline_has_both_transformers_and_its_vae_optimized_and_lends_its_scheduler(model):
    pipe = MiniMaxH3Blocks().init_pipeline()
    with pytest.raises(UnsupportedError, match="Load its components first"):
        h3lean.optimize(pipe)
    vae = load_video_vae(synthetic_vae.video_vae(synthetic_vae.MINIATURE), DEVICE, torch.float32)
    pipe.update_components(transformer=twin(model), transformer_ref=model, vae=vae, scheduler=MiniMaxH3Scheduler())
    assert h3lean.optimize(pipe, step_cache=1.0, kernels="no_triton") is pipe
    assert pipe.transformer.h3lean.settings == pipe.transformer_ref.h3lean.settings
    assert vae.h3lean.kernels == "no_triton"

    pipe.scheduler.set_timesteps(11)
    arguments = inputs(model, CLIP, TEXT_TOKENS)
    for time in pipe.scheduler.timesteps[:3]:
        pipe.transformer_ref(**arguments | {"timestep": time.expand(2).to(DEVICE)})
    assert "skipped steps 2-3" in pipe.transformer_ref.h3lean.report


def test_the_image_transformer(model, lean_blocks):
    torch.manual_seed(0)
    sizes = {name: model.config[name] for name in ("hidden_size", "num_attention_heads", "ffn_dim", "text_dim")}
    image = MiniMaxH3ImageTransformer2DModel(**sizes, num_layers=2, time_embed_hidden_dim=8, time_embed_dim=8)
    image, arguments = image.to(DEVICE).eval(), inputs(model, CLIP, TEXT_TOKENS)
    rows = torch.cat([arguments["text_indices"], arguments.pop("video_indices")])
    del arguments["audio_indices"], arguments["audio_hidden_states"]
    arguments |= {name: arguments[name][rows] for name in ("timestep_indices", "token_tags", "position_ids")}
    arguments |= {"image_indices": torch.arange(TEXT_TOKENS, len(rows), device=DEVICE), "pdd_step_index": 3}
    with torch.no_grad():
        expected = image(**arguments).sample
    assert error(h3lean.optimize(image, **CUT)(**arguments).sample, expected) < ROUNDING
    assert len(lean_blocks) == 2


def whole(model, **options):
    return torch.compile(model, backend="eager", **options)


def in_place(model, **options):
    model.compile(backend="eager", **options)
    return model


def repeated_blocks(model, **options):
    model.compile_repeated_blocks(backend="eager", **options)
    return model


def each_block(model, **options):
    model.transformer_blocks = torch.nn.ModuleList(whole(block, **options) for block in model.transformer_blocks)
    return model


@pytest.mark.parametrize("optimize_first", [True, False])
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("compiled", [whole, in_place, repeated_blocks, each_block])
def test_a_compiled_model_stays_lean_or_is_refused(model, lean_blocks, compiled, fullgraph, optimize_first):
    torch.compiler.reset()
    expected = run(model)
    model = compiled(h3lean.optimize(model, **CUT) if optimize_first else model, fullgraph=fullgraph)
    if not optimize_first:
        h3lean.optimize(model, **CUT)
    if fullgraph and compiled in (whole, in_place):
        with pytest.raises(UnsupportedError, match="fullgraph=True cannot work"):
            run(model)
    else:
        assert max(error(run(model), expected) for _ in range(2)) < ROUNDING
        assert len(lean_blocks) == 4


@pytest.mark.parametrize("part", ["decode", "decoder", "blocks"])
def test_so_does_a_compiled_vae(part):
    torch.compiler.reset()
    tensors, latent = synthetic.in_float32(synthetic_vae.video_vae(synthetic_vae.MINIATURE)), randn(1, 24, 2, 2, 2)
    vae = h3lean.optimize(load_video_vae(tensors, DEVICE, torch.float32))
    expected, report = vae.decode(latent).sample, vae.h3lean.report
    repeated_blocks(vae, fullgraph=True) if part == "blocks" else setattr(vae, part, whole(getattr(vae, part)))
    vae.h3lean.report = ""
    assert torch.equal(vae.decode(latent).sample, expected)
    assert vae.h3lean.report == report


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_offloading_to_disk(model, tmp_path, lean_blocks, level):
    expected = run(model)
    options = {"offload_type": level, "num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path)}
    model.enable_group_offload(DEVICE, torch.device("cpu"), **options)
    h3lean.optimize(model, **CUT)
    assert max(error(run(model), expected) for _ in range(2)) < ROUNDING
    assert len(lean_blocks) == 4


def test_int8_weights_offloaded_by_block(tmp_path):
    path = write(tmp_path / "model.safetensors", checkpoint("int8"))
    model = h3lean.load_transformer(path, device="cpu")
    model.enable_group_offload(DEVICE, num_blocks_per_group=1)
    assert identical(run(model), run(h3lean.load_transformer(path)))
