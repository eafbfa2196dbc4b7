import comfy_kitchen
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, attention_reference, error, randn

from h3lean import Sparse, UnsupportedError
from h3lean.backends.select import Platform, sparse_attention
from h3lean.backends.sparse import KitchenSparse, make_pattern
from h3lean.geometry import Layout
from h3lean.kernels.portable.routing import choose_torch, sparse_attention_torch
from h3lean.sampling.attention import is_sparse_step
from h3lean.sampling.moment import Moment

TOKENS = 2500
PROTECTED = [(0, 37), (700, 790), (1250, 1413)]  # text, reference audio, audio: none on a block's edge


def layout(tokens):
    edges = [edge for span in PROTECTED for edge in span] + [tokens]
    kinds = "text", "ref_img", "ref_audio", "ref_img", "audio", "video"
    return Layout(tuple(zip(edges, edges[1:], kinds, strict=False)))


def sigmas(steps, shift=12):
    return [shift * s / (1 + (shift - 1) * s) for s in torch.linspace(1, 0, steps + 1).tolist()]


def kinds(schedule, levels=None):
    return "".join(".S"[is_sparse_step(Sparse(), Moment(level, schedule))] for level in levels or schedule[:-1])


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, "."), (2, ".."), (4, ".SS."), (8, "..SSSS.."), (20, "...." + "S" * 12 + "....")]
)
def test_first_and_last_steps_are_dense(steps, expected):
    assert kinds(sigmas(steps)) == expected


def test_a_second_pass_has_its_own_first_and_last_steps():
    assert kinds(sigmas(20)[16:]) == ".SS."


def test_extra_evaluations_follow_their_noise_level():
    a, b, c, d, _ = schedule = sigmas(4)
    levels = [1.02, a, (a + b) / 2, b * (1 + 1e-7), (b + c) / 2, c, (c + d) / 2, d * (1 + 1e-7), d / 2]
    assert kinds(schedule, levels) == "...SSSS.."


def test_missing_sigmas_are_an_error_unless_all_steps_are_sparse():
    assert is_sparse_step(Sparse(steps="all"), Moment(0.5))
    with pytest.raises(UnsupportedError, match="sigmas"):
        is_sparse_step(Sparse(), Moment(0.5))


def test_short_sequences_and_full_density_stay_dense():
    platform = Platform(torch.device("cpu"), torch.float32)
    assert sparse_attention(Sparse(), platform, layout(12_287)) is None
    assert sparse_attention(Sparse(density=1), platform, layout(50_000)) is None
    assert sparse_attention(Sparse(), platform, layout(12_288)).name == "sol at 15% (torch)"


@given(st.integers(300, 3000), st.floats(0.01, 1), st.data())
def test_protected_tokens_attend_and_are_attended_in_full(tokens, density, data):
    edges = sorted(data.draw(st.lists(st.integers(0, tokens), min_size=4, max_size=4)))
    protected = [edges[:2], edges[2:]]
    q, k = randn(2, tokens, 1, 8).cpu()
    chosen = choose_torch(q, k, make_pattern(Sparse(density=density), tokens, protected, "cpu"))[0]
    for token in (token for start, stop in protected for token in range(start, stop)):
        assert chosen[token // 128].all()
        assert chosen[:, token // 64].all()


def test_density_is_the_share_of_unprotected_blocks():
    pattern = make_pattern(Sparse(), 93_312, [(0, 1280)], "cpu")
    assert pattern.kept == 20 + 216  # 15% of the other 1,438


def test_the_pooled_term_is_exact_when_blocks_are_uniform():
    q, k, v = randn(40, 3, 2, 128).repeat_interleave(64, dim=0)[:TOKENS].unbind(1)
    exact = attention_reference(q, k, v)
    sol, sla = (make_pattern(Sparse(method), TOKENS, PROTECTED, DEVICE) for method in ("sol", "sla"))
    assert error(sparse_attention_torch(q, k, v, sol), exact) < 1e-5
    assert error(sparse_attention_torch(q, k, v, sla), exact) > 0.1


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
@pytest.mark.parametrize("method", ["sol", "sla"])
def test_protected_rows_equal_dense_attention(kernels, method):
    sparse = Sparse(method, min_tokens=0)
    dtype, tolerance = (torch.bfloat16, 0.025) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
    if kernels == "auto":
        run = sparse_attention(sparse, Platform(DEVICE, dtype), layout(TOKENS)).run
    elif hasattr(comfy_kitchen, "sol_attn"):
        run = KitchenSparse(sparse, TOKENS, PROTECTED, dtype, DEVICE)
    else:
        pytest.skip("this comfy-kitchen has no sol_attn")
    q, k, v = randn(TOKENS, 3, 2, 128, dtype=dtype).unbind(1)
    exact = attention_reference(q, k, v)
    out = run(q, k, v)
    for start, stop in PROTECTED:
        for rows in (slice(start, stop), slice(start, start + 1), slice(stop - 1, stop)):
            assert error(out[rows], exact[rows]) < tolerance
    assert error(out[1700:2300], exact[1700:2300]) > 0.3


def test_an_old_kitchen_is_told_the_version_needed(monkeypatch):
    monkeypatch.delattr(comfy_kitchen, "sol_attn_is_available", raising=False)
    with pytest.raises(UnsupportedError, match=r"comfy-kitchen 0\.2\.33 or newer"):
        sparse_attention(Sparse(), Platform(torch.device("meta"), torch.bfloat16, "kitchen"), layout(20_000))
