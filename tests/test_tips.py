from types import SimpleNamespace

import pytest
import torch

from h3lean.backends import costs
from h3lean.backends.interface import Attention
from h3lean.sampling.tips import FP16, INT8, tip

EXACT, KITCHEN = costs.TORCH_EXACT, costs.KITCHEN_INT8


@pytest.mark.parametrize(
    ("capability", "dtype", "attention", "tokens", "has_int8", "expected"),
    [
        ((7, 5), torch.float32, EXACT, 38_000, True, FP16),
        ((7, 5), torch.float16, EXACT, 38_000, True, INT8),
        ((6, 1), torch.float32, EXACT, 38_000, False, None),
        ((8, 9), torch.bfloat16, EXACT, 38_000, True, INT8),
        ((12, 0), torch.bfloat16, KITCHEN, 38_000, True, None),
        ((8, 9), torch.bfloat16, EXACT, 2_000, True, None),
        ((8, 9), torch.bfloat16, EXACT, 38_000, False, None),
        ((9, 0), torch.bfloat16, EXACT, 38_000, True, None),
    ],
)
def test_a_tip_is_given_only_where_it_can_run_and_helps_much(capability, dtype, attention, tokens, has_int8, expected):
    card = SimpleNamespace(is_nvidia=True, capability=capability, dtype=dtype, has_kitchen_int8_attention=has_int8)
    assert tip(card, [Attention("any", None, attention)], tokens) == expected
