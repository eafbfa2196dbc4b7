"""The VAE's plain Triton kernels against their twins: in the interpreter, or on a GPU."""

import pytest
import torch
from support import DEVICE, error, randn

from h3lean.backends import checks
from h3lean.kernels.operands import split_heads
from h3lean.kernels.portable.bounded import QUERY_GAIN, bounded_attention, bounded_attention_torch
from h3lean.kernels.portable.padding import GroupNorm, norm_and_pad, norm_and_pad_torch

pytest.importorskip("triton")


@pytest.mark.parametrize("tokens", [5, 64, 149])
@pytest.mark.parametrize("interleaved", [False, True])
def test_bounded_attention(tokens, interleaved):
    q, k, v = split_heads(randn(2, tokens, 3 * 2 * 64, dtype=torch.float16), 64, interleaved)
    k.copy_(torch.nn.functional.rms_norm(k, (64,)))
    q.copy_(k * QUERY_GAIN)  # each query meets the largest logit that there can be
    q[0] *= -1
    assert error(bounded_attention(q, k, v), bounded_attention_torch(q, k, v)) < 1e-3


@pytest.mark.parametrize(("shape", "front"), [((2, 64, 2, 3, 67), 2), ((1, 32, 1, 2, 2), 0), ((1, 1024, 2, 4, 5), 2)])
def test_norm_and_padding(shape, front):
    x = randn(*shape) * (1 + randn(shape[2], 1, 1).abs()) + 3
    norm = GroupNorm(randn(shape[1], seed=1), randn(shape[1], seed=2), 1e-6)
    assert error(norm_and_pad(x, norm, 1, front), norm_and_pad_torch(x, norm, 1, front)) < 2e-5
    assert torch.equal(norm_and_pad(x, None, 0, front), norm_and_pad_torch(x, None, 0, front))


def test_the_encoders_own_checks_pass():
    assert max(error(check.kernel(), check.twin()) for check in checks.encoder(DEVICE, torch.float16)) < 2e-3
