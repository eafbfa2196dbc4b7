"""The Gluon kernels, which no interpreter runs, against their twins."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, attention_reference, error, randn

from h3lean import Sparse
from h3lean.backends.select import Platform
from h3lean.backends.sparse import make_pattern
from h3lean.backends.vsa import make_cubes
from h3lean.bench import synthetic
from h3lean.geometry import Layout, spans
from h3lean.kernels.operands import Gate, Rotary, TokenRows, rotation_matrices
from h3lean.kernels.portable.cubes import vsa_torch
from h3lean.kernels.portable.quantize import quantize_torch
from h3lean.kernels.portable.routing import route, sparse_attention_torch
from h3lean.kernels.portable.scores import round_for_attention
from h3lean.weights.layers import Layer

pytestmark = pytest.mark.hopper

BF16 = torch.bfloat16
LENGTHS = [1, 63, 128, 129, 1000, 4289]


def test_every_kernel_family_is_in_use():
    platform = Platform(DEVICE, BF16)
    layers = [Layer.of(synthetic.store(randn(256, 256), kind), None, 0, 0) for kind in ("bf16", "int8")]
    reasons = (
        *(platform.why_no_hopper_matmul(with_lora) for with_lora in (False, True)),
        *(platform.why_no_hopper_attention(kind) for kind in ("exact", "int8", "sparse", "vsa")),
        *(Platform(DEVICE, torch.float16).why_no_hopper_decoder([layer]) for layer in layers),
        platform.why_no_triton_cubes(),
        platform.why_no_triton_product(),
        *(Platform(DEVICE, dtype).why_no_triton_encoder() for dtype in (torch.float16, BF16, torch.float32)),
    )
    assert reasons == (None,) * 13


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("rank", [0, 8, 392])
def test_products(tokens, rank):
    from h3lean.kernels.hopper import matmul

    lora = (quantize_torch(randn(512, 1280, seed=3) / 36), randn(1536, rank, dtype=BF16) / rank**0.5) if rank else ()
    x, w = randn(tokens, 1280, dtype=BF16), matmul.Weight(quantize_torch(randn(1536, 1280, seed=1) / 36), None, *lora)
    rows, runs = quantize_torch(x), quantize_torch(x * torch.arange(1280, device=DEVICE) / 640, scales=5)
    thirds = [replace(w, matrix=w.matrix[span], up=w.up[span] if rank else None) for span in spans(1536, 512)]
    angles = randn(tokens, 48)
    rotary = Rotary(randn(2, 128, dtype=BF16), 1e-5, rotation_matrices(angles.cos(), angles.sin()).to(BF16))
    gate = Gate(randn(3, 1536, dtype=BF16), TokenRows.from_index(torch.arange(tokens, device=DEVICE) % 3))
    for kernel, twin, operands in (
        (matmul.project_swiglu_, matmul.project_swiglu_torch_, (rows, w, True)),
        (matmul.project_swiglu_, matmul.project_swiglu_torch_, (rows, w, False)),
        (matmul.project_heads_, matmul.project_heads_torch_, (rows, [w], rotary)),
        (matmul.project_heads_, matmul.project_heads_torch_, (rows, thirds, rotary)),
        (matmul.project_residual_, matmul.project_residual_torch_, (rows, w, gate)),
        (matmul.project_residual_, matmul.project_residual_torch_, (runs, w, gate)),
    ):
        width = 768 if kernel is matmul.project_swiglu_ else 1536
        actual, expected = (randn(tokens + 200, width, dtype=BF16, seed=2) for _ in range(2))
        kernel(actual[:tokens], *operands)
        twin(expected[:tokens], *operands)
        assert error(actual[:tokens], expected[:tokens]) < 1e-3
        assert torch.equal(actual[tokens:], expected[tokens:])


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("operand", [quantize_torch, torch.clone])
def test_products_of_the_vae(tokens, operand):
    from h3lean.kernels.hopper import matmul

    def half(*shape, seed=0):
        return randn(*shape, dtype=torch.float16, seed=seed)

    x, w = operand(half(tokens, 1280)), matmul.Weight(operand(half(1536, 1280, seed=1) / 36), half(1536))
    rotary = Rotary(randn(2, 64), 1e-5, rotation_matrices(half(tokens, 24).cos(), half(tokens, 24).sin()))
    gate = Gate(half(1, 1536), TokenRows.from_runs([(0, tokens, 0)], half(tokens)))
    for name, width, operands in (
        ("swiglu", 768, (w, True)),
        ("swiglu", 768, (w, False)),
        ("heads", 1536, ([w], rotary, True)),
        ("heads", 1536, ([w], rotary, False)),
        ("residual", 1536, (w, gate)),
    ):
        actual, expected = half(tokens + 200, width, seed=2), half(tokens + 200, width, seed=2)
        getattr(matmul, f"project_{name}_")(actual[:tokens], x, *operands)
        getattr(matmul, f"project_{name}_torch_")(expected[:tokens], x, *operands)
        assert error(actual[:tokens], expected[:tokens]) < 2e-4
        assert torch.equal(actual[tokens:], expected[tokens:])


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize(("name", "tolerance"), [("exact_flash", 0.003), ("int8_flash", 0.014)])
def test_attention_at_any_length(tokens, name, tolerance):
    from h3lean.kernels.hopper import flash

    q, k, v = randn(tokens, 3, 4, 128, dtype=BF16).unbind(1)
    out = getattr(flash, name)(q, k, v)
    assert error(out, attention_reference(q, k, v)) < tolerance
    assert torch.equal(out[:, 256:], getattr(flash, name)(q[:, 2:], k[:, 2:], v[:, 2:]))


@pytest.mark.parametrize("loudness", [8, 16, 30, 3000])
def test_softmax_is_exact_at_any_logit_range(loudness):
    from h3lean.kernels.hopper.flash import exact_flash, int8_flash

    # Each query singles out its own key, by a margin that rounding cannot close.
    qkv = randn(3000, 3, 2, 128, dtype=BF16)
    qkv[:, 0] = qkv[:, 1] * loudness
    q, k, v = qkv.unbind(1)
    pattern = make_pattern(Sparse(), 3000, [(0, 100)], DEVICE)
    for out in (exact_flash(q, k, v), int8_flash(q, k, v), int8_flash(q, k, v, pattern)):
        torch.testing.assert_close(out, v.flatten(1), rtol=2**-7, atol=1e-6)


def test_exact_attention_on_wide_random_logits():
    from h3lean.kernels.hopper.flash import exact_flash

    q, k, v = (randn(3001, 3, 2, 128) * torch.tensor([60, 1, 1], device=DEVICE).view(3, 1, 1)).to(BF16).unbind(1)
    assert error(exact_flash(q, k, v), attention_reference(q, k, v)) < 0.003


@pytest.mark.parametrize("method", ["sol", "sla"])
@pytest.mark.parametrize("tokens", [1025, 4289])
def test_sparse_attention(method, tokens):
    from h3lean.kernels.hopper.flash import int8_flash

    qkv = randn(tokens, 3, 4, 128) + randn(68, 3, 4, 128, seed=1).repeat_interleave(64, dim=0)[:tokens] / 2
    q, k, v = qkv.to(BF16).unbind(1)
    pattern = make_pattern(Sparse(method, 0.25), tokens, [(0, 70), (500, 520)], DEVICE)
    routes = route(*round_for_attention(q.flatten(1), k.flatten(1), means=True), v.flatten(1), pattern)
    chosen = q.new_zeros(4, len(pattern.order), len(pattern.forced) + 2, dtype=torch.bool)
    chosen.scatter_(2, routes.blocks.long(), True)
    chosen[..., -2:] = chosen[:, pattern.order[: pattern.dense_tiles].long()] = True

    out = int8_flash(q, k, v, pattern)
    assert error(out, sparse_attention_torch(q, k, v, pattern, chosen)) < 0.016
    assert torch.equal(out[500:520], int8_flash(q, k, v)[500:520])
    assert torch.equal(out[:, 256:], int8_flash(q[:, 2:], k[:, 2:], v[:, 2:], pattern))


def test_int8_attention_on_outliers_is_no_worse_than_kitchens():
    from h3lean.backends.select import int8_attention
    from h3lean.bench.synthetic import LOUD_CHANNELS, LOUD_GAINS

    qkv = randn(4000, 3, 8, 128)
    qkv[:, 1] += randn(8, 128, seed=1)
    qkv[:, 1, :, LOUD_CHANNELS] *= torch.tensor(LOUD_GAINS, device=DEVICE)
    qkv[:, 0, :, LOUD_CHANNELS] *= 3
    q, k, v = qkv.to(BF16).unbind(1)
    ours, kitchens = (int8_attention(Platform(DEVICE, BF16, kernels)).run(q, k, v) for kernels in ("auto", "kitchen"))
    assert error(ours, attention_reference(q, k, v)) < error(kitchens, attention_reference(q, k, v))


@pytest.mark.parametrize("loudness", [1, 40])
@pytest.mark.parametrize(("prefix", "grid"), [(70, (7, 9, 10)), (300, (12, 16, 16)), (1, (5, 21, 13))])
def test_vsa(prefix, grid, loudness):
    from h3lean.kernels.hopper.flash import vsa_flash

    tokens = prefix + grid[0] * grid[1] * grid[2]
    cubes = make_cubes(Layout(((0, prefix, "text"), (prefix, tokens, "video")), grid), 0.2, DEVICE)
    qkv = randn(tokens, 4, 4, 128) + randn(len(cubes.lengths), 4, 4, 128, seed=1)[cubes.slots // 64] / 2
    if loudness > 1:  # each query singles out its own key, and the first launch overflows
        qkv[:, 0] = qkv[:, 1] * loudness
    heads = qkv.to(BF16).unbind(1)
    out = vsa_flash(cubes, *heads)
    assert error(out, vsa_torch(cubes, *(each.float() for each in heads))) < 0.02
    assert torch.equal(out[:, 256:], vsa_flash(cubes, *(each[:, 2:] for each in heads)))
