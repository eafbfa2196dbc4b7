"""Stand-ins for the nodes of the packs that h3lean replaces, under their ids and with their inputs.

ComfyUI's own node replacement cannot translate a value, and fails on a prompt that lacks a mapped input.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import nodes
from comfy_api.latest import io

from ....errors import UnsupportedError
from ....settings import Sparse
from ....store import names
from .checkpoints import H3LeanLoadLatent, H3LeanSaveLatent
from .decoding import H3LeanBarrier, H3LeanVAE
from .sampling import H3LeanModel, H3LeanMultiGPU

# Star7's values of attention_backend. Those with the same settings here differ in its kernels only.
SLA, SOL = (Sparse(method, steps="all", min_tokens=0) for method in ("sla", "sol"))
VSA = replace(SLA, method="vsa", density=0.1)
BACKENDS: dict[str, dict[str, Any]] = {
    name: settings
    for settings, family in (
        ({}, "existing"),
        ({"attention": "int8"}, "comfy_kitchen_int8"),
        ({"sparse": SLA}, "sla_sm75_qk_int8_pv_fp16 sla_sm75_all_int8 sla_sm75_all_int8_experimental"),
        ({"sparse": SLA}, "sla_sm80+_qk_int8_pv_bf16 sla_sm80+_qk_int8_pv_fp16"),
        ({"sparse": SLA}, "sla_sm80+_all_int8 sla_sm80+_all_int8_experimental"),
        ({"sparse": SOL}, "sol_sm75_qk_int8_pv_fp16 sol_sm75_all_int8 sol_sm75_all_int8_experimental"),
        ({"sparse": SOL}, "sol_sm80+_bf16_official sol_sm80+_all_int8 sol_sm80+_all_int8_experimental"),
        (
            {"attention": "int8", "sparse": replace(SLA, steps="middle")},
            "hybrid_sm75_ck_sla_all_int8 hybrid_sm80+_ck_sla_all_int8 "
            "hybrid_sm80+_ck_sla_qk_int8_pv_bf16 hybrid_sm80+_ck_sla_qk_int8_pv_fp16",
        ),
        (
            {"attention": "int8", "sparse": replace(SOL, steps="middle")},
            "hybrid_sm75_ck_sol_all_int8 hybrid_sm80+_ck_sol_all_int8 hybrid_sm80+_ck_sol_bf16_official",
        ),
        ({"sparse": VSA}, "vsa_sm75 vsa_sm80+"),
        ({"attention": "int8", "sparse": replace(VSA, steps="middle")}, "hybrid_sm75_ck_vsa hybrid_sm80+_ck_vsa"),
    )
    for name in family.split()
}
ABOVE = "as in the widget above"


def _star7_inputs() -> list[Any]:
    """In the order in which Star7 saves them, which is not that of its schema.

    The frontend fills widgets by position. Of nine values it drops the one at the forced input, which leaves
    the layout of eight. web/star7.js puts seven in their places. A workflow that was saved again without that script
    has the backend one widget early, so those widgets take any type.
    """
    unused = {"optional": True, "tooltip": "Not used: h3lean plans chunks and recovers by itself."}

    def anything(name: str) -> Any:
        return io.MultiType.Input(io.String.Input(name, default="", **unused), types=[io.Int, io.Boolean])

    return [
        io.Int.Input("chunk_tokens", default=8192, min=0, max=65536, **unused),
        io.Boolean.Input("auto_halve_on_oom", default=True, **unused),
        io.Boolean.Input("verbose", default=True, **unused),
        io.Int.Input("mlp_chunk_tokens", default=8192, min=0, max=65536, **unused),
        anything("qkv_chunk_tokens"),
        io.Int.Input("out_proj_chunk_tokens", force_input=True, **unused),
        anything("disable_dynamic_prefetch"),
        anything("reuse_mlp_weights"),
        io.Combo.Input(
            "attention_backend", [ABOVE, *BACKENDS], optional=True, tooltip="Runs as h3lean's nearest equivalent."
        ),
    ]


def _backend(name: Any) -> dict[str, Any]:
    if not isinstance(name, str) or name not in BACKENDS:
        raise UnsupportedError(f"attention_backend is {name!r}, which Star7 2.16 does not have. Choose it again.")
    return BACKENDS[name]


def _check_star7(cls: type, attention_backend: Any = ABOVE) -> bool | str:
    try:
        if attention_backend not in (ABOVE, None):  # None is computed
            _backend(attention_backend)
    except UnsupportedError as error:
        return str(error)
    return True


def _has_int8_attention(device: Any) -> bool:
    import torch

    from ....backends.select import Platform

    return Platform(device, torch.bfloat16).has_kitchen_int8_attention


def _from_star7(model: Any, attention_backend: str = ABOVE, reuse_mlp_weights: Any = None, **_: Any) -> dict[str, Any]:
    if attention_backend == ABOVE:
        attention_backend = reuse_mlp_weights if reuse_mlp_weights in BACKENDS else "existing"
    settings, device = dict(_backend(attention_backend)), model.load_device
    if "attention" in settings and not _has_int8_attention(device):
        del settings["attention"]  # Star7's default, which it too gives up on such a card
        logging.getLogger("h3lean").warning("h3lean: INT8 attention cannot run on %s, so it is left as it is", device)
    return {"model": model, **settings}


def _myang_inputs(length: str) -> list[Any]:
    prefix, segment = H3LeanLoadLatent.define_schema().inputs[:2]
    prefix.default = names.MYANG.default
    label = "The length to label the file with, which the loader must name again."
    return [prefix, segment, io.Int.Input(length, default=125, min=1, max=names.MOST_FRAMES, tooltip=label)]


def _from_myang(filename_prefix: str, segment_index: int, expected_frames: int) -> dict[str, Any]:
    """Myang checks the label alone, however far it is from the true length."""
    from ....store import latent
    from ..checkpoints.latents import output_folder

    label = latent.load(names.find(output_folder(), filename_prefix, segment_index)).label
    expected_frames = 0 if label == expected_frames else expected_frames
    return {"filename_prefix": filename_prefix, "segment_index": segment_index, "expected_frames": expected_frames}


def _parallel_inputs() -> list[Any]:
    _, devices, shortest, *_ = H3LeanMultiGPU.define_schema().inputs
    return [io.Combo.Input("devices", ["disabled", "auto", "2", "3", "4"], tooltip=devices.tooltip), shortest]


@dataclass(frozen=True)
class Replaced:
    ours: Any
    keeps: int  # how many of our first inputs it has too
    more_inputs: Callable[[], list[Any]] = list
    translate: Callable[..., dict[str, Any]] = dict  # from its inputs to ours
    fixed: dict[str, Any] = field(default_factory=dict)
    check: Callable[..., bool | str] | None = None


STAR7 = Replaced(H3LeanModel, 1, _star7_inputs, _from_star7, check=_check_star7)
REPLACED = {
    "MiniMaxH3ActivationChunkStar7": STAR7,
    "MiniMaxH3RoPEChunkPatch": STAR7,
    "MiniMaxH3AttentionParallel": Replaced(H3LeanMultiGPU, 1, _parallel_inputs),
    "H3LatentPhaseBarrier": Replaced(H3LeanBarrier, 1),
    "H3PinnedVAEDevice": Replaced(H3LeanVAE, 2),
    "H3Pass1CheckpointSave": Replaced(
        H3LeanSaveLatent, 1, partial(_myang_inputs, "frames"), fixed={"myang_name": True}
    ),
    "H3Pass1CheckpointLoad": Replaced(H3LeanLoadLatent, 0, partial(_myang_inputs, "expected_frames"), _from_myang),
}


def stand_ins() -> list[type[io.ComfyNode]]:
    """A pack that loaded before ours keeps its ids. One that loads after takes them back."""
    return [_stand_in(node_id, old) for node_id, old in REPLACED.items() if node_id not in nodes.NODE_CLASS_MAPPINGS]


def _stand_in(node_id: str, old: Replaced) -> type[io.ComfyNode]:
    def define_schema(cls: type) -> io.Schema:
        ours = old.ours.define_schema()
        return io.Schema(
            node_id,  # and no display name, which would outlive this node if its own pack loads later
            category="h3lean/replaced packs",
            description=f"This node's pack is not installed, so it runs as {ours.display_name}. {ours.description}",
            inputs=[*ours.inputs[: old.keeps], *old.more_inputs()],
            outputs=ours.outputs,
            hidden=ours.hidden,
            is_deprecated=True,
        )

    def execute(cls: type, **inputs: Any) -> io.NodeOutput:
        return old.ours.execute.__func__(cls, **old.translate(**inputs), **old.fixed)

    # A subclass would inherit what ComfyUI has cached of our node's schema.
    ours = {name: member.__func__ for name, member in vars(old.ours).items() if isinstance(member, classmethod)}
    methods = {**ours, "define_schema": define_schema, "execute": execute}
    if "fingerprint_inputs" in ours:
        methods["fingerprint_inputs"] = partial(ours["fingerprint_inputs"], **old.fixed)
    if old.check:
        methods["validate_inputs"] = old.check
    members = {name: classmethod(method) for name, method in methods.items()}
    return type(node_id, (io.ComfyNode,), {"__module__": __name__, **members})
