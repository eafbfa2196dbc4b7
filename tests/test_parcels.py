import torch
from hypothesis import given
from hypothesis import strategies as st

from h3lean.kernels.contracts import FLOATS
from h3lean.weights.parcels import AHEAD, Packer, Parcel


@st.composite
def factors(draw):
    rows, columns, seed = (draw(st.integers(1, 40)) for _ in range(3))
    whole = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)).to(draw(st.sampled_from(FLOATS)))
    return draw(st.sampled_from([whole, whole.T, whole[:, :1], whole[rows // 2 :], torch.nn.Parameter(whole)]))


@given(st.lists(st.lists(factors(), min_size=1, max_size=4), min_size=1, max_size=6), st.lists(st.integers(0, 5)))
def test_parcels_arrive_whole_and_aligned_in_any_order(contents, order):
    parcels = list(map(Parcel, contents))
    packer = Packer(parcels, pinned=False)
    for index in (each % len(parcels) for each in [0, *order]):
        with torch.inference_mode():
            arrived = parcels[index].unpacked(packer.packed(index))
        for sent, got in zip(contents[index], arrived, strict=True):
            assert got.dtype == sent.dtype and torch.equal(got, sent)
            assert got.is_contiguous() and got.data_ptr() % 16 == 0


def test_parcels_in_their_order_are_packed_once_and_only_a_few_ahead():
    packed = []

    class Counted(Parcel):
        def pack_(self, place):
            packed.append(self)
            return super().pack_(place)

    parcels = [Counted([torch.ones(3)]) for _ in range(10)]
    packer = Packer(parcels, pinned=False)
    for index in range(25):
        packer.packed(index % 10)
        assert index + 1 <= len(packed) <= index + 1 + AHEAD
