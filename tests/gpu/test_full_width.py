"""One block of the real width: the memory estimate, and lengths at which 32-bit offsets wrap."""

import pytest
import torch
from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb
from peft import LoraConfig
from support import DEVICE, error, identical

import h3lean
from h3lean import Sparse
from h3lean.bench import synthetic
from h3lean.bench.in_diffusers import LINEARS, inputs, load, twin
from h3lean.bench.measure import StepMeter
from h3lean.geometry import Clip

pytestmark = pytest.mark.gpu

ROWS = 128


@pytest.fixture(scope="module")
def tensors():
    return synthetic.checkpoint(synthetic.Recipe(blocks=1), DEVICE)


@pytest.fixture(scope="module")
def model(tensors):
    return load(tensors, torch.bfloat16)


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
@pytest.mark.parametrize(
    "mode",
    [{}, {"attention": "int8"}, {"sparse": Sparse(steps="all")}, {"sparse": Sparse("vsa", steps="all")}],
    ids=["exact", "int8", "sol", "vsa"],
)
def test_plans_cover_their_peak_and_change_no_bit(model, kernels, mode):
    if "sparse" in mode and mode["sparse"].method == "vsa":
        model = load(synthetic.checkpoint(synthetic.Recipe(blocks=1, gated=True), DEVICE), torch.bfloat16)
    arguments, results = inputs(model, Clip(1056, 608, 107)), []
    for cuts in ({}, {"heads_per_group": 6, "chunk_tokens": 1408}):
        lean, meter = h3lean.optimize(twin(model), kernels=kernels, memory="lowest", **mode, **cuts), StepMeter(DEVICE)
        lean(**arguments)
        results.append(meter(lean, **arguments, return_dict=False))
        assert 0.6 < meter.peak_bytes / lean.h3lean.run.record.plan.peak_bytes <= 1
    assert identical(*results)


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
def test_plans_cover_an_unmerged_lora(tensors, kernels):
    model, results = load(tensors, torch.bfloat16), []
    model.add_adapter(LoraConfig(r=128, init_lora_weights=False, target_modules=LINEARS))
    arguments = inputs(model, Clip(1056, 608, 107))
    for cuts in ({}, {"heads_per_group": 6, "chunk_tokens": 1408}, {"heads_per_group": 2, "chunk_tokens": 512}):
        lean, meter = h3lean.optimize(twin(model), kernels=kernels, memory="lowest", **cuts), StepMeter(DEVICE)
        lean(**arguments)
        results.append(meter(lean, **arguments, return_dict=False))
        assert 0.6 < meter.peak_bytes / lean.h3lean.run.record.plan.peak_bytes <= 1
        assert "host's own code" not in lean.h3lean.report
        if "Hopper INT8" in lean.h3lean.report:
            assert identical(results[-1], results[0])
    with torch.no_grad():
        assert error(results[-1], model(**arguments, return_dict=False)) < 0.04


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_paths_of_rtx_20(tensors, dtype):
    """No Triton, and protected float16 or float32."""
    model, meter, results = load(tensors, dtype), StepMeter(DEVICE), []
    arguments = inputs(model, Clip(640, 384, 56))
    with torch.no_grad():
        expected = load(synthetic.in_float32(tensors), torch.float32)(**arguments, return_dict=False)
    for memory in ("lowest", "auto"):
        lean = h3lean.optimize(twin(model), kernels="no_triton", memory=memory)
        lean(**arguments)
        results.append(meter(lean, **arguments, return_dict=False))
        assert meter.peak_bytes <= lean.h3lean.run.record.plan.peak_bytes
        assert ("protected fp16" in lean.h3lean.report) == (dtype == torch.float16)
    assert max(error(each, expected) for each in results) < 0.04


def last_rows_in_float32(model, arguments):
    """The stock layers on the last video rows only. K and V need every token, so they go by head."""
    block, attn = model.transformer_blocks[0], model.transformer_blocks[0].attn
    text = model.token_refiner(model.context_embedder(arguments["encoder_hidden_states"]))
    x = torch.cat(
        [text, model.audio_proj_in(arguments["audio_hidden_states"]), model.proj_in(arguments["hidden_states"])], 1
    )
    temb = model.time_embedder(model.time_proj(arguments["timestep"]))
    rows = arguments["timestep_indices"] * 3 + arguments["token_tags"]
    shift, scale, gate, *mlp = block.adaln_proj(temb)
    h, rope = block.norm1(x).mul_((1 + scale)[rows]).add_(shift[rows]), model.rope(arguments["position_ids"])
    attended = []
    for weights in zip(*(layer.weight.split(4 * 128) for layer in (attn.to_q, attn.to_k, attn.to_v)), strict=True):
        q, k, v = ((part @ w.T).unflatten(2, (4, 128)) for part, w in zip((h[:, -ROWS:], h, h), weights, strict=True))
        q, k = (
            _apply_rotary_emb(attn.norm_q(q), *(each[-ROWS:] for each in rope)),
            _apply_rotary_emb(attn.norm_k(k), *rope),
        )
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 128**-0.5
        attended.append(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v).flatten(2))
    x = x[:, -ROWS:] + gate[0] * attn.to_out[0](torch.cat(attended, 2))
    x = x + mlp[2][0] * block.ff(block.norm2(x) * (1 + mlp[1][0]) + mlp[0][0])
    return model.proj_out(model.norm_out(x, temb, arguments["timestep_indices"][-ROWS:]))


@pytest.mark.long
@pytest.mark.parametrize("clip", [Clip(1344, 768, 277), Clip(1344, 768, 379), Clip(2048, 1472, 362)], ids=str)
def test_the_last_rows_of_long_sequences(tensors, model, clip):
    """83,000, 114,000 and 316,000 tokens."""
    if torch.cuda.get_device_properties(DEVICE).total_memory < 60 * 2**30:
        pytest.skip("the reference needs an 80 GB card")
    arguments = inputs(model, clip)
    with torch.no_grad():
        expected = last_rows_in_float32(load(synthetic.in_float32(tensors), torch.float32), arguments)
    for settings in ({}, {"attention": "int8", "memory": "lowest"}, {"attention": "int8", "kernels": "kitchen"}):
        actual = h3lean.optimize(twin(model), **settings)(**arguments).sample[:, -ROWS:]
        print(settings, f"{error(actual, expected):.4f}")
        assert error(actual, expected) < 0.04
