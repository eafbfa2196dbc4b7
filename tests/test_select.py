"""The choice of kernels on cards and installs that are not at hand."""

import pytest
import torch
from support import attention_reference, error, randn

from h3lean import UnsupportedError
from h3lean.backends import checks, dense, select, self_tests
from h3lean.backends.costs import UNFUSED_EXACT, Product
from h3lean.backends.select import Backends, Platform
from h3lean.bench import synthetic
from h3lean.geometry import Widths
from h3lean.kernels import language
from h3lean.kernels.operands import Gate, Norm, Rotary, TokenRows
from h3lean.kernels.portable import heads, modulate, quantize, residual
from h3lean.settings import Settings
from h3lean.weights.layers import Layer

pytest.importorskip("triton")

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Returns the families whose self-tests were asked for. Those in `failing` fail."""

    def pretend(capability, failing=()):
        asked = []
        monkeypatch.setattr(select, "_capability", lambda _: capability)
        monkeypatch.setattr(
            select, "failure", lambda _, test: asked.append(test.checks) or ("no" if test.checks in failing else None)
        )
        return asked

    return pretend


@pytest.mark.parametrize(
    ("capability", "version", "needed"),
    [((12, 0), "3.2.0", "3.3"), ((12, 0), "3.3.1", None), ((12, 1), "3.4.0", "3.5"), ((8, 9), "3.2.0", None)],
)
def test_a_triton_that_does_not_know_the_card_never_compiles(card, monkeypatch, capability, version, needed):
    asked, platform = card(capability), Platform(CARD, torch.bfloat16)
    monkeypatch.setattr(language.triton, "__version__", version)
    for why_no in (platform.why_no_triton, platform.why_no_triton_encoder, platform.why_no_triton_cubes):
        assert why_no() == (needed and f"this card needs Triton {needed} or newer, which is not installed")
    assert bool(asked) == (needed is None)


@pytest.mark.parametrize(
    ("capability", "failing", "product"),
    [((8, 9), (), Product.TRITON), ((8, 9), [checks.triton_product], Product.EAGER), ((7, 5), (), Product.EAGER)],
)
def test_without_kitchens_cuda_kernels_the_state_and_its_cure_are_named(
    card, monkeypatch, capability, failing, product
):
    card(capability, failing)
    monkeypatch.setattr(Platform, "has_compiled_kitchen", False)
    backends = Backends(Settings(), CARD, torch.bfloat16, Widths())
    int8, floats = ([Layer.of(synthetic.store(randn(256, 256), kind), None, 0, 0)] for kind in ("int8", "bf16"))
    assert backends.platform.int8_product() is product
    assert ("comfy-kitchen's Triton backend" in backends.describe(int8)) == (product is Product.TRITON)
    assert "cu130" in backends.advice(int8)
    assert backends.advice(floats) is None


def test_without_a_fused_kernel_attention_holds_few_scores(card, monkeypatch):
    card((8, 0), [checks.fused_attention])
    monkeypatch.setattr(dense, "SCORE_BYTES", 4 * 300 * 70)
    attention, (q, k, v) = select.exact_attention(Platform(CARD, torch.float32)), randn(300, 3, 2, 128).unbind(1)
    assert (attention.costs, "no fused kernel" in attention.name) == (UNFUSED_EXACT, True)
    assert error(attention.run(q, k, v), attention_reference(q, k, v)) < 1e-5


def test_torchs_quadratic_kernel_is_never_allowed(monkeypatch):
    monkeypatch.setattr(
        dense.functional, "scaled_dot_product_attention", lambda *_: torch.backends.cuda.math_sdp_enabled()
    )
    assert [dense.fused_attention(order, *[None] * 3) for order in (dense.FLASH_FIRST, dense.CUDNN_FIRST)] == [
        False
    ] * 2


@pytest.mark.parametrize("text", ["Triton Error [CUDA]: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling"])
def test_a_drivers_lack_of_memory_is_no_verdict_on_a_kernel(text):
    errors = [RuntimeError(text)]

    def family(_):
        if errors:
            raise errors.pop()
        return []

    test = self_tests.SelfTest(family, CARD, ())
    with pytest.raises(RuntimeError, match=text[-10:]):
        self_tests.failure(None, test)
    assert self_tests.failure(None, test) is None


def test_launchers_refuse_what_their_kernels_would_misread():
    from h3lean.kernels.hopper import flash, matmul

    x = randn(8, 768, dtype=torch.bfloat16)
    rows, weight = TokenRows.from_runs([(0, 8, 0)], x), matmul.Weight(x.repeat(96, 1))
    norm, gate = Norm(x[:1], x[:1], 1e-5, rows), Gate(x[:1], rows)
    sixteen_pairs = Rotary(x[:2, :64].contiguous(), 1e-5, x[:, :64].view(8, 16, 2, 2))
    for launch, named in (
        (lambda: matmul.project_heads_(x.clone(), x, [weight], sixteen_pairs), "RoPE's cosines"),
        (lambda: matmul.project_residual_(x.clone(), x.half(), weight, gate), "the input"),
        (lambda: matmul.project_swiglu_(x.clone(), x, weight, True), "the weight"),
        (lambda: flash.exact_flash(*x.view(8, 3, 4, 64).unbind(1)), "Q, K and V"),
        (lambda: modulate.modulate(x.repeat(1, 2)[:, :768], norm, x.dtype), "the residual"),
        (lambda: residual.add_gated_(x[:4], x[:4], gate), "table rows"),
        (lambda: heads.finish_heads(x[:4], sixteen_pairs, None, False), "RoPE's matrices"),
        (lambda: quantize.quantize_rows(x[:, :700].contiguous()), "whole rotations"),
    ):
        with pytest.raises(UnsupportedError, match=named):
            launch()
