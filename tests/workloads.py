"""Full-width workloads for the planner's tests."""

from h3lean.backends.costs import KITCHEN_INT8, HopperCosts, LibraryCosts, Product
from h3lean.geometry import Widths
from h3lean.plan import Workload

HOPPER = HopperCosts(Widths())
KITCHEN = LibraryCosts(Widths(), can_compact=True, folds_swiglu=True)
FLOATS = LibraryCosts(Widths(), product=Product.FLOAT)
OPAQUE = LibraryCosts(Widths(), opaque=True)


def workload(tokens, costs, kernel=KITCHEN_INT8, **others):
    return Workload(tokens, (costs,), (costs,), (kernel,), **others)
