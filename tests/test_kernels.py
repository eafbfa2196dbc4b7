"""The plain Triton kernels against their twins: on the GPU if there is one, else in Triton's interpreter."""

import weakref

import comfy_kitchen
import pytest
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from support import DEVICE, attention_reference, error, randn

from h3lean import Sparse
from h3lean.backends import checks
from h3lean.backends.eager import EagerBackend
from h3lean.backends.library import LibraryBackend
from h3lean.backends.sparse import make_pattern
from h3lean.kernels.operands import Gate, Norm, Quantized, Rotary, TokenRows
from h3lean.kernels.portable import heads, merge, modulate, quantize, residual, routing, scores, swiglu

pytest.importorskip("triton")

# The interpreter's bf16 arithmetic is wrong.
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
ROUNDING = 2 * torch.finfo(DTYPE).eps


def operands(tokens, width):
    x = randn(tokens, width, dtype=DTYPE)
    rows = TokenRows.from_runs([(0, 2, 1), (2, tokens, torch.arange(tokens - 2) % 3)], x)
    gain, shift = randn(2, 3, width, dtype=DTYPE, seed=1)
    return x, Norm(gain, shift, 1e-5, rows), Gate(shift, rows)


@pytest.mark.parametrize("width", [256, 5376])
def test_glue(width):
    x, norm, gate = operands(7, width)
    assert error(modulate.modulate(x, norm, DTYPE), modulate.modulate_torch(x, norm, DTYPE)) < ROUNDING
    for gate_first in (True, False):
        assert error(swiglu.swiglu(x, gate_first, 0.5), swiglu.swiglu_torch(x, gate_first, 0.5)) < ROUNDING
    actual, expected = x.flip(0), x.flip(0)
    residual.add_gated_(actual, x, gate)
    residual.add_gated_torch_(expected, x, gate)
    assert error(actual, expected) < ROUNDING


@pytest.mark.parametrize(
    ("width", "pairs", "interleaved"), [(128, 48, False), (64, 24, True), (96, 48, False), (40, 6, True)]
)
@pytest.mark.parametrize("count", [1, 14])
def test_heads_are_normed_and_turned_in_place_or_on_their_way(width, pairs, interleaved, count):
    x = randn(5, 3 * count * width, dtype=DTYPE)
    rotary = Rotary(randn(2, width, dtype=DTYPE, seed=1), 1e-5, randn(5, pairs, 2, 2, dtype=DTYPE, seed=2))
    with comfy_kitchen.use_backend("eager"):
        expected = heads.finish_heads_kitchen(x.clone(), rotary, None, interleaved)
    out = x.new_zeros(7, x.shape[1])
    heads.finish_heads(x, rotary, out[1:6], interleaved)
    assert error(out[1:6], expected) < ROUNDING
    assert not out[::6].any()
    assert torch.equal(heads.finish_heads(x, rotary, None, interleaved), out[1:6])


def test_sliced_rows_agree_with_their_index():
    _, norm, _ = operands(9, 256)
    rows = norm.rows[slice(1, 6)]
    from_runs = torch.cat([torch.as_tensor(row).cpu().expand(stop - start) for start, stop, row in rows.runs])
    assert from_runs.tolist() == rows.index.tolist() == [1, 0, 1, 2, 0]


def assert_same_rounding(actual, expected):
    assert error(actual.scales, expected.scales) < 1e-3
    difference = (actual.values.int() - expected.values.int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() < 0.02


@pytest.mark.parametrize("width", [256, 5376, 14336])
@pytest.mark.parametrize("normed", [False, True])
def test_quantize_rows(width, normed):
    x, norm, _ = operands(6, width)
    norm = norm if normed else None
    assert_same_rounding(quantize.quantize_rows(x, norm), quantize.quantize_torch(x, norm))


def test_quantize_runs_fills_only_its_columns():
    x = randn(70, 512, dtype=DTYPE)
    out = Quantized(x.new_zeros(70, 1024, dtype=torch.int8), x.new_zeros(70, 4, dtype=torch.float32))
    quantize.quantize_runs_(out.columns(slice(256, 768)), x)
    assert_same_rounding(out.columns(slice(256, 768)), quantize.quantize_torch(x, scales=2))
    assert not out.values[:, :256].any()
    assert not out.scales[:, 3].any()


def test_our_rotation_is_kitchens():
    x = randn(5, 768)
    values, params = TensorWiseINT8Layout.quantize(x, per_channel=True, convrot=True)
    assert_same_rounding(quantize.quantize_torch(x), Quantized(values, params.scale))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rounding_hides_no_nan_and_makes_none_from_zeros():
    x = randn(3, 512, dtype=DTYPE)
    x[0, 300], x[1] = float("nan"), 0
    rounded = quantize.quantize_rows(x)
    assert rounded.scales.isnan().flatten().tolist() == [True, False, False]
    assert not rounded.values[1].any()


def test_rounded_scores_keep_the_softmax_despite_loud_channels():
    qkv = randn(300, 3, 2, 128)
    qkv[:, 1, :, [19, 82]] *= 25
    qkv[:, 1] += 30 * randn(2, 128, seed=1)
    q, k, v = qkv.to(DTYPE).unbind(1)
    queries, keys = scores.round_for_attention(q.flatten(1), k.flatten(1))
    rounded_q = queries.values.view_as(q) * queries.scales.T[..., None] / scores.LOGIT_SCALE
    rounded_k = keys.values.view_as(k) * keys.scales.repeat_interleave(64, dim=1)[:, :300].T[..., None]
    assert error(attention_reference(rounded_q, rounded_k, v), attention_reference(q, k, v)) < 0.025


def test_routing():
    tokens = 1100
    # Every block has a direction of its own, so that scores are far enough apart to rank alike.
    qkv = randn(tokens, 3, 1, 128) + randn(18, 3, 1, 128, seed=1).repeat_interleave(64, dim=0)[:tokens]
    q, k, v = qkv.to(DTYPE).unbind(1)
    pattern = make_pattern(Sparse(density=0.4), tokens, [(0, 70)], DEVICE)
    queries, keys = scores.round_for_attention(q.flatten(1), k.flatten(1), means=True)
    routes = routing.route(queries, keys, v.flatten(1), pattern)

    tile = 4
    chosen = routing.choose_torch(q, k, pattern)[0, :, :-2]
    assert routes.blocks[0, 1:-1].flatten().tolist() == chosen[1:-1].nonzero()[:, 1].tolist()
    assert torch.equal(routes.block_scales[0, tile], keys.scales[0, :-2][chosen[tile]])

    skipped = ~chosen[tile]
    logits = queries.means[0, 2 * tile].float() @ keys.means[0, :-2][skipped].float().T * 0.6931472
    pooled = logits.softmax(0) @ v[:1024, 0].float().view(16, 64, 128).mean(1)[skipped]
    assert error(routes.pooled_values[0, 2 * tile], pooled) < 2 * ROUNDING
    assert float(routes.pooled_mass[0, 2 * tile]) == pytest.approx(float(logits.logsumexp(0)) / 0.6931472 + 6, abs=0.01)


def test_the_expansion_is_freed_before_the_contraction():
    x, _, gate = operands(5, 256)
    expansions, alive = [], []

    def expand(rows):
        expansions.append(weakref.ref(both := rows.repeat(1, 2)))
        return both

    def contract(rows):
        alive.append(expansions[0]() is not None)
        return rows

    EagerBackend(DTYPE).add_mlp_(x, x, expand, contract, True, gate)
    assert alive == [False]


def test_every_glue_kernel_has_a_self_test_that_passes():
    each = checks.glue(DEVICE, DTYPE)
    assert len(each) == sum(
        name.startswith(("_", "add")) and not name.startswith("__") for name in vars(LibraryBackend)
    )
    assert max(error(check.kernel(), check.twin()) for check in each) < ROUNDING


def lora_on_int8(size):
    """`size` is the change of a weight, in INT8 steps."""
    weight, down, up = quantize.quantize_torch(randn(256, 512)), randn(128, 512, seed=1), randn(256, 128, seed=2)
    return weight, (down / 16).to(DTYPE), (up * weight.scales * size * 16 / 128**0.5).to(DTYPE)


@pytest.mark.parametrize("size", [0.002, 1, 300])
@pytest.mark.parametrize("merge_", [merge.merge_, merge.merge_torch_])
def test_a_merge_keeps_a_lora_of_any_size_on_average(merge_, size):
    weight, down, up = lora_on_int8(size)
    before = weight.values * weight.scales
    change = up.float() @ (down.float().view(-1, 256) @ quantize.hadamard(256).to(DEVICE)).view(down.shape)
    merge_(weight, down, up)
    moved = weight.values * weight.scales - before
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.25 if size < 1 else 0.01)
    noise = (moved - change) / weight.scales
    assert noise.square().mean().sqrt() < min(0.45, 1.1 * size**0.5)
    assert weight.values.abs().amax(1).min() >= 126 and weight.values.min() >= -127


def test_a_merge_with_known_peaks_gives_the_same_bits_and_nan_shows():
    (first, down, up), (second, *_) = lora_on_int8(1), lora_on_int8(1)
    up[3, 0] = torch.nan
    merge.merge_(second, down, up, merge.merge_(first, down, up))
    assert first.scales.isnan().nonzero().tolist() == [[3, 0]]
    assert torch.equal(first.values, second.values) and torch.equal(first.scales[4:], second.scales[4:])
