"""Attaches the engine to a ComfyUI model, through two wrappers on its patcher."""

from __future__ import annotations

import dataclasses
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.utils
import torch
from comfy.ldm.minimax import model as h3
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import Tensor

from ....backends.kernels import Kernels
from ....backends.sparse import step_at
from ....errors import UnsupportedError
from ....geometry import Clip, Widths, ceil_div
from ....parallel import cards
from ....parallel.engine import make_engine
from ....sampling.attention import AttentionChoice
from ....sampling.edges import require_finite
from ....sampling.engine import Job
from ....sampling.schedule import Schedule
from ....settings import Settings
from ...modules import has_hooks, has_own_forward, replaced
from ..attention import users_attention
from ..layers import attention_layers, mlp_layers
from ..memory import ComfyHost
from .forward import LeanForward, has_block_patches, has_foreign_attention, keeps_host_block
from .report import RunReport

KEY = "h3lean"
PICTURES = ("cond", "ref_img", "video")


def make_lean(patcher: Any, **changes: Any) -> Any:
    """A clone of `patcher` that samples through the engine, with `changes` to what earlier nodes have set."""
    model = getattr(patcher.model, "diffusion_model", patcher.model)
    if not isinstance(model, h3.MiniMaxH3Model):
        raise UnsupportedError(
            f"h3lean works only on MiniMax H3, but this node's input is a {type(patcher.model).__name__} model. "
            "Load an H3 diffusion model, or bypass the node."
        )
    earlier = patcher.get_attachment(KEY)
    settings = dataclasses.replace(earlier.engine.settings if earlier else Settings(), **changes)
    cards.require(settings.devices, patcher.load_device)
    lean, clone = LeanModel(settings), patcher.clone()
    if settings.precision == "fp16" and _stream_dtype(clone) != torch.float32:
        # The host then keeps the residual, the text path and the final layer in float32.
        if clone.model.manual_cast_dtype is None:
            clone.set_model_compute_dtype(torch.float32)
        else:  # its layers cast already, and forcing them would dequantise INT8 weights
            clone.add_object_patch("manual_cast_dtype", torch.float32)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, lean.sample), (WrappersMP.APPLY_MODEL, lean.apply_model)):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    clone.set_attachments(KEY, lean)
    return clone


class LeanModel:
    # The layers as the planner sees them. A run keeps them: describing them takes a tenth of a small step.
    _described: dict[Any, Any] | None = None

    def __init__(self, settings: Settings) -> None:
        self.engine = make_engine(settings)
        self.report = RunReport(self.engine)

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        with self.report.run():
            return self._sample(executor, *args, **kwargs)

    def _sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around a whole run: refuse what cannot run, and tell the host what to leave free when it loads weights."""
        guider, shapes = executor.class_obj, kwargs.get("latent_shapes")
        if shapes is None:  # a custom guider; each step still plans for itself
            return executor(*args, **kwargs)
        patcher = guider.model_patcher
        if len(shapes) < 2 and type(patcher.model) is comfy.model_base.MiniMaxH3:  # the image model needs no audio
            raise UnsupportedError("H3 samples audio and video together, but this latent holds only one stream.")
        layouts = [
            _layout(cond.get("cross_attn"), shapes, cond.get("minimax_keyframes"), cond.get("minimax_refs"))
            for conds in guider.conds.values()
            for cond in conds or ()
        ]
        longest = max(layouts, key=lambda layout: layout.seq_len)
        job, choice = self._job(patcher, longest, shapes, guider.model_options.get("transformer_options", {}))
        if patcher.get_callbacks(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention"):
            choice.yield_to("ComfyUI's Model Sparse Attention node")
        working_set = self.engine.working_set(job, ComfyHost(patcher).room())
        with replaced(patcher.model, "memory_required", lambda *_, **__: working_set), replaced(self, "_described", {}):
            return executor(*args, **kwargs)

    def apply_model(
        self,
        executor: Any,
        x: Tensor,
        sigma: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        """Around one step. This is outside the host's allocation graph, so a failed forward can be repeated."""

        def host_forward() -> Tensor:
            return executor(x, sigma, c_concat, c_crossattn, control, options, **kwargs)

        model, options = executor.class_obj, transformer_options or {}
        patcher, shapes = model.current_patcher, kwargs.get("latent_shapes") or [x.shape]
        if patcher is None or comfy.model_management.in_training:
            self.engine.note("this call is not part of sampling, so it runs the stock forward")
            return host_forward()
        payload = kwargs.get("minimax_payload") or {}
        layout = _layout(c_crossattn, shapes, payload.get("keyframes"), payload.get("refs"), payload.get("layout"))
        job, choice = self._job(patcher, layout, shapes, options)
        level = float(sigma.flatten()[0])
        levels = options["sample_sigmas"].tolist() if "sample_sigmas" in options else None
        choice.at_step(level, levels)

        def forward(schedule: Schedule) -> Tensor:
            keep_spread = self.engine.settings.devices != "disabled" and not job.watched
            lean = LeanForward(schedule, choice, job.tokens, keep_spread)
            with lean.installed(model.diffusion_model, _guest_blocks(patcher)):
                return host_forward()

        step = step_at(level, levels) + 1 if levels else level
        when = f"at step {step} of {len(levels) - 1}" if levels else f"at sigma {level:.4g}"
        with self.report.forward(step, patcher, job, choice, options):
            denoised = self.engine.run(job, ComfyHost(patcher), forward)
            streams = comfy.utils.unpack_latents(denoised, shapes)
            require_finite(dict(zip(("video", "audio"), streams, strict=False)), when)  # which waits for the GPU
        return denoised

    def _job(self, patcher: Any, layout: Any, shapes: Any, options: dict[str, Any]) -> tuple[Job, AttentionChoice]:
        settings, blocks, device = self.engine.settings, patcher.model.diffusion_model.blocks, patcher.load_device
        attn, mlp, frequencies = blocks[0].attn, blocks[0].mlp, len(patcher.model.diffusion_model.rope.inv_freq)
        widths = Widths(mlp.fc1.in_features, attn.heads, attn.head_dim, mlp.fc2.in_features, 6 * frequencies)
        kernels = Kernels(settings, device, _stream_dtype(patcher), widths)
        if settings.precision == "fp16" and kernels.stream_dtype != torch.float32:
            raise UnsupportedError(
                "precision=fp16 needs a float32 residual, but a later node changes the compute dtype."
            )
        dtype, guest_values = kernels.platform.dtype, _guest_values(patcher, widths, options)
        described = {} if self._described is None else self._described
        if blocks not in described:
            described[blocks] = [
                (attention_layers(each.attn, device, dtype), mlp_layers(each.mlp, device, dtype)) for each in blocks
            ]
        kernels.try_out(*described[blocks][0])
        protected = [(start, stop) for start, stop, kind in layout.segments if kind not in PICTURES]
        choice = AttentionChoice(settings, kernels.platform, layout.seq_len, protected, self.engine.note)
        job = Job(
            layout.seq_len,
            described[blocks],
            kernels,
            choice.all(users_attention(each.attn, options, device) for each in blocks),
            guest_values * kernels.stream_dtype.itemsize,
            Clip.of_latent(*shapes[0][2:]),
            guest_values > 0
            or any(map(has_hooks, blocks))
            or has_own_forward(patcher.model.diffusion_model, "_forward"),
        )
        return job, choice


def _stream_dtype(patcher: Any) -> torch.dtype:
    return patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()


def _layout(text: Tensor | None, shapes: Any, keyframes: Any, refs: Any, cached: Any = None) -> Any:
    (*_, frames, height, width), audio = shapes[0], shapes[1][-1] if len(shapes) > 1 else 0
    signature = (0 if text is None else text.shape[1], frames, 2 * ceil_div(height, 2), 2 * ceil_div(width, 2), audio)
    if cached is not None and cached.signature[:4] == signature[:4]:
        return cached
    return h3.PackedLayout(*signature, keyframes=keyframes, refs=refs)


def _guest_blocks(patcher: Any) -> list[Any]:
    """H3 blocks that patches bring along, such as a ControlNet's."""
    guests = {id(guest.model): guest.model for guest in patcher.model_patches_models()}
    return [module for guest in guests.values() for module in guest.modules() if isinstance(module, h3.DiTBlock)]


def _guest_values(patcher: Any, widths: Widths, options: dict[str, Any]) -> int:
    """A guess at how many values a token other packs' patches hold."""
    blocks, values = patcher.model.diffusion_model.blocks, 0
    if any(map(has_foreign_attention, blocks)):
        values += 2 * widths.hidden + 4 * widths.inner
    if any(map(keeps_host_block, blocks)) or has_block_patches(options):
        values += 3 * widths.hidden
    if _guest_blocks(patcher):
        values += 3 * widths.hidden
    return values
