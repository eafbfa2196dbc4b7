"""VSA's tiles, kernels and twins. The Gluon loop under them is in `gpu/test_hopper.py`."""

import comfy_kitchen
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, error, randn

from h3lean.backends import checks
from h3lean.backends.vsa import kitchen_vsa, make_cubes
from h3lean.geometry import Layout
from h3lean.kernels.portable import cubes as kernels

HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter's bf16 arithmetic is wrong


def layout(prefix, grid):
    edges = torch.tensor([0, *prefix, grid[0] * grid[1] * grid[2]]).cumsum(0).tolist()
    return Layout(tuple(zip(edges, edges[1:], [*["text"] * len(prefix), "video"], strict=False)), grid)


RAGGED = layout([70, 9], (6, 9, 10))


@given(st.lists(st.integers(1, 200), min_size=1, max_size=3), st.tuples(*[st.integers(1, 10)] * 3))
def test_every_token_has_one_row_in_its_own_segment_or_cube(prefix, grid):
    sequence = layout(prefix, grid)
    cubes = make_cubes(sequence, 0.1, "cpu")
    assert (cubes.prefix, len(cubes.lengths) - cubes.prefix) == sequence.tiles
    assert cubes.sources[cubes.slots].tolist() == list(range(sequence.tokens))
    assert (cubes.slots % 64 < cubes.lengths[cubes.slots // 64]).all() and cubes.lengths.sum() == sequence.tokens
    corner = torch.cartesian_prod(*map(torch.arange, grid)) // 4
    sides = corner[-1] + 1
    cube = (corner[:, 0] * sides[1] + corner[:, 1]) * sides[2] + corner[:, 2]
    assert (cubes.slots[sum(prefix) :] // 64).tolist() == (cubes.prefix + cube).tolist()
    assert all(cubes.slots[start] % 64 == 0 for start, _, _ in sequence.segments)


@pytest.mark.skipif(not hasattr(comfy_kitchen, "sol_attn"), reason="this comfy-kitchen has no sol_attn")
@pytest.mark.parametrize("density", [0.01, 0.3, 0.999])
def test_the_twin_is_kitchens_definition(density):
    cubes, heads = make_cubes(RAGGED, round(density, 2), "cpu"), randn(RAGGED.tokens, 4, 2, 128).cpu().unbind(1)
    q, k, v, gate = (each[cubes.sources][None] for each in heads)
    prefix = {"sink_blocks": [0, cubes.prefix], "sink_q": [0, cubes.prefix], "block_len": cubes.lengths}
    defined = comfy_kitchen.sol_attn(q, k, v, topk_ratio=density, tail=False, coarse_gate=gate, **prefix)
    expected = defined[0, cubes.slots].flatten(1)
    assert error(kernels.vsa_torch(cubes, *heads), expected) < 1e-5
    assert error(kitchen_vsa(cubes, *heads, dtype=torch.float32, triton=False), expected) < 1e-5
    assert error(kernels.vsa_torch(cubes, *heads[:3]), expected) > 0.02


def test_the_triton_kernels_match_their_twins():
    [check] = checks.cubes(DEVICE, HALF)
    assert error(check.kernel(), check.twin()) < 4 * torch.finfo(HALF).eps
    cubes, x = make_cubes(RAGGED, 0.2, DEVICE), randn(RAGGED.tokens, 2, 128, dtype=HALF)
    assert torch.equal(kernels.gather(x, cubes, zeros=False)[0], kernels.gather_torch(x, cubes, zeros=False)[0])


@pytest.mark.parametrize("sequence", [RAGGED, layout([130, 5], (4, 12, 12))], ids=["odd prefix", "odd tiles"])
def test_each_tile_of_a_pair_gets_its_own_keys_once(sequence):
    cubes = make_cubes(sequence, 0.3, DEVICE)
    tiles = len(cubes.lengths)
    scores, scales = randn(2, tiles, tiles) + 500, randn(2, tiles + tiles % 2, seed=1)
    lists, chosen = kernels.list_tiles(scores, scales, cubes), kernels.choose_torch(scores, cubes)
    for head, tile in torch.cartesian_prod(torch.arange(2), torch.arange(tiles)).tolist():
        start, shared, rounds = lists.headers[head, tile // 2].tolist()
        stages = [*range(shared), *range(shared + tile % 2, 2 * rounds - shared, 2)]
        places = [start + 2 * stage + side for stage in stages for side in (0, 1)]
        places = [place for place in places if lists.entries[place] % 128]
        keys = lists.entries[places] // 128
        assert sorted(keys.tolist()) == chosen[head, tile].nonzero().flatten().tolist()
        assert torch.equal(lists.entries[places] % 128, cubes.lengths[keys])
        assert torch.equal(lists.scales[places], scales[head, keys])
