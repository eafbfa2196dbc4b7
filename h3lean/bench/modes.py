"""The ways of running a model that `h3lean bench` compares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..settings import Settings, Sparse

SPARSE = Sparse(steps="all", min_tokens=0)


@dataclass(frozen=True)
class Mode:
    settings: Settings | None  # None is stock
    baseline: str = "stock"
    host_attention: str = "default"


def chosen(names: Sequence[str], devices: str) -> dict[str, Mode]:
    """Each of our modes is followed by itself on `devices`, if there are any."""
    modes = {}
    for name, mode in MODES.items():
        if {name, "all"} & {*names}:
            modes[name] = mode
            if mode.settings and devices != "disabled":
                modes[f"{name}-multi"] = Mode(replace(mode.settings, devices=devices), name)
    return modes


def _with_lowest(name: str, settings: Settings, baseline: str) -> dict[str, Mode]:
    lowest = "lowest" if name == "lean" else f"{name}-lowest"
    return {name: Mode(settings, baseline), lowest: Mode(replace(settings, memory="lowest"), name)}


MODES = {
    "stock": Mode(None),
    **_with_lowest("lean", Settings(), "stock"),
    "stock-exact": Mode(None, host_attention="exact"),
    **_with_lowest("kitchen", Settings(kernels="kitchen"), "stock-exact"),
    **_with_lowest("no-triton", Settings(kernels="no_triton"), "stock-exact"),
    "stock-int8": Mode(None, host_attention="int8"),
    **_with_lowest("int8", Settings(attention="int8"), "stock-int8"),
    **_with_lowest("kitchen-int8", Settings(attention="int8", kernels="kitchen"), "stock-int8"),
    "stock-sol": Mode(None, host_attention="sol"),
    **_with_lowest("sol", Settings(sparse=SPARSE), "stock-sol"),
    **_with_lowest("kitchen-sol", Settings(sparse=SPARSE, kernels="kitchen"), "stock-sol"),
    "sla": Mode(Settings(sparse=replace(SPARSE, method="sla")), "stock-sol"),
}
