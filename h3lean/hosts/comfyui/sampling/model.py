"""Attaches the engine to a ComfyUI model, through wrappers on its patcher."""

from __future__ import annotations

import dataclasses
import functools
import logging
import uuid
from contextlib import nullcontext
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.utils
import torch
from comfy.ldm.minimax import model as h3
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....errors import UnsupportedError
from ....parallel import cards
from ....parallel.placement import start_run
from ....progress import shown_by
from ....sampling.edges import require_finite
from ....sampling.moment import Moment
from ....sampling.retry import EVERYTHING, retrying
from ....settings import Settings
from ...modules import replaced, uncompiled
from ..attention import without_sparse_node
from ..checkpoints import plans
from ..display import show_on_model_node
from ..layers import Casting, CastingOf
from ..memory import outside_allocation_graph
from ..resuming.opening import open_journal
from ..resuming.side_effects import attached_code
from . import patches
from .first_use import settle_attention_order
from .forward import LeanForward
from .keyframes import require_keyframes_fit
from .report import Report
from .request import Model, packed_layout, residual_dtype, window_shapes
from .streaming import SamplingHost, Streaming

KEY, RUN_KEY = "h3lean", "h3lean run"
REFINE = "preprocess_text_embeds"
FC2_NOTE = "the bypass LoRA's fc2 part is applied, which this ComfyUI drops by itself: the video differs from stock's"


def make_lean(patcher: Any, **changes: Any) -> Any:
    """A clone of `patcher` that samples through the engine, with `changes` to what earlier nodes have set."""
    if not isinstance(uncompiled(getattr(patcher.model, "diffusion_model", patcher.model)), h3.MiniMaxH3Model):
        raise UnsupportedError(
            f"h3lean works only on MiniMax H3, but this node's input is a {type(patcher.model).__name__} model. "
            "Load an H3 diffusion model, or bypass the node."
        )
    earlier = patcher.get_attachment(KEY)
    settings = dataclasses.replace(earlier.settings if earlier else Settings(), **changes)
    cards.require(settings.devices, patcher.load_device)
    lean, clone = LeanModel(settings), patcher.clone()
    if settings.precision == "fp16" and residual_dtype(clone) != torch.float32:
        # The host then keeps the residual, the text path and the final layer in float32.
        if clone.model.manual_cast_dtype is None:
            clone.set_model_compute_dtype(torch.float32)
        else:  # its layers cast already, and forcing them would dequantise INT8 weights
            clone.add_object_patch("manual_cast_dtype", torch.float32)
    if clone.patches and clone.is_dynamic():
        # Merged weights stay on the card for any clone with this id, and ours round differently from the host's.
        clone.patches_uuid = uuid.uuid5(clone.patches_uuid, f"{KEY} {settings.kernels}")
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, lean.sample), (WrappersMP.APPLY_MODEL, lean.apply_model)):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    clone.wrappers = _with_outermost(clone.wrappers, WrappersMP.OUTER_SAMPLE, RUN_KEY, lean.whole_run)
    clone.set_attachments(KEY, lean)
    return clone


class LeanModel:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.run, self.report = settings, start_run(settings), Report()
        self._models: dict[Any, Model] | None = None  # by patcher, while a sampler runs
        self._streamings: dict[Any, Streaming | None] = {}
        self._foreign_code: list[Any] | None = None

    def whole_run(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Outside all other wrappers, some of which sample twice. A run that fails reports the steps it finished."""
        self.run, self.report, self._models = start_run(self.settings), Report(), {}
        guider, self._foreign_code = executor.class_obj, None
        settle_attention_order(guider.model_patcher.load_device)
        self.run.journal = open_journal(guider, args, kwargs, self.settings, self.run.record.note)
        try:
            with shown_by(show_on_model_node), self._journaling_text(guider.model_patcher):
                return executor(*args, **kwargs)
        finally:
            self.run.end()
            self._models = self._foreign_code = None
            self._streamings.clear()
            if self.report.text:
                logging.getLogger("h3lean").info("h3lean: run report\n  %s", self.report.text.replace("\n", "\n  "))

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Refuse what cannot run, and tell the host what to leave free when it loads the weights."""
        guider, shapes = executor.class_obj, kwargs.get("latent_shapes")
        if shapes is None:  # a custom guider; each step still plans for itself
            return executor(*args, **kwargs)
        patcher = guider.model_patcher
        if len(shapes) < 2 and type(patcher.model) is comfy.model_base.MiniMaxH3:  # the image model needs no audio
            raise UnsupportedError("H3 samples audio and video together, but this latent holds only one stream.")
        options = without_sparse_node(guider.model_options.get("transformer_options", {}))
        if self.settings.step_cache:
            patches.refuse_other_caches(options)
        mask = args[4] if len(args) > 4 else kwargs.get("denoise_mask")
        masks = [] if mask is None else comfy.utils.unpack_latents(mask, shapes)
        conds = [cond for each in guider.conds.values() for cond in each or ()]
        for cond in conds:
            require_keyframes_fit(cond.get("minimax_keyframes"), shapes[0])
        window = window_shapes(shapes, guider.model_options)
        layouts = (
            packed_layout(cond.get("cross_attn"), window, cond.get("minimax_keyframes"), cond.get("minimax_refs"))
            for cond in conds
        )
        longest = max(layouts, key=lambda layout: layout.seq_len)

        def describe() -> Any:
            with patches.as_for_this_prompt(patcher):  # which brings bypass LoRAs onto the card
                casting = self._casting(patcher, Casting.after_load(patcher))
                return Model.of(patcher, self.settings, casting).request(longest, window, options, masks)

        request = retrying(SamplingHost(patcher, None), describe, lambda: EVERYTHING)
        host = SamplingHost(patcher, self._streaming(patcher))
        job = self.run.job(request, host)
        working_set = self.run.working_set(job, host.room())
        with replaced(patcher.model, "memory_required", lambda *_, **__: working_set):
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
        patcher, options = executor.class_obj.current_patcher, transformer_options or {}
        if patcher is None or comfy.model_management.in_training:
            self.run.record.note("this call is not part of sampling, so it runs the stock forward")
            return executor(x, sigma, c_concat, c_crossattn, control, options, **kwargs)
        options, shapes = without_sparse_node(options), kwargs.get("latent_shapes") or [x.shape]
        options["wrappers"] = _with_outermost(
            options["wrappers"], WrappersMP.DIFFUSION_MODEL, KEY, outside_allocation_graph
        )
        payload, masks = kwargs.get("minimax_payload") or {}, map(kwargs.get, ("denoise_mask", "audio_denoise_mask"))
        packed = packed_layout(
            c_crossattn, shapes, payload.get("keyframes"), payload.get("refs"), payload.get("layout")
        )
        request = self._model(patcher).request(packed, shapes, options, masks)
        sigmas = options["sample_sigmas"].tolist() if "sample_sigmas" in options else None
        moment = Moment(float(sigma.flatten()[0]), sigmas)
        conditioning = *options.get("uuids", ()), *getattr(options.get("context_window"), "index_list", ())

        network = patches.network_of(patcher)
        if self.run.journal and self._foreign_code is None:
            self._foreign_code = attached_code(network)

        streaming = self._streaming(patcher)
        with self.run.step(request, SamplingHost(patcher, streaming), moment, conditioning) as step:
            forward = LeanForward(step, streaming, self._foreign_code or [])
            with forward.installed(network, patches.guest_blocks(patcher)):
                denoised = executor(x, sigma, c_concat, c_crossattn, control, options, **kwargs)
            streams = comfy.utils.unpack_latents(denoised, shapes)
            require_finite(dict(zip(("video", "audio"), streams, strict=False)), str(moment))  # which waits for the GPU
        plans.note(step.job, step.plan, self.settings, patcher)
        if self._models is not None:
            self.report.update(self.run.record, patcher, options)
        return denoised

    def _journaling_text(self, patcher: Any) -> Any:
        """The refined text is an input of every step, and its last bits depend on where the host has the weights."""
        network, journal = patches.network_of(patcher), self.run.journal
        # The host would take our stand-in for the original of a method that a node patches, and put it back later.
        if not journal or f"diffusion_model.{REFINE}" in {*patcher.object_patches, *patcher.object_patches_backup}:
            return nullcontext()
        refine = getattr(network, REFINE)

        def journaled(text: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            compute = functools.partial(refine, text, *args, **kwargs)
            return journal.evaluate([text, args, kwargs], compute, text.device)[0]

        return replaced(network, REFINE, journaled)

    def _model(self, patcher: Any) -> Model:
        models = {} if self._models is None else self._models
        if patcher not in models:
            models[patcher] = Model.of(patcher, self.settings, self._casting(patcher, Casting.now))
            if any(map(patches.drops_bypass_on_fc2, patches.blocks_of(patches.network_of(patcher)))):
                self.run.record.note(FC2_NOTE)
        return models[patcher]

    def _streaming(self, patcher: Any) -> Streaming | None:
        streamings = {} if self._models is None else self._streamings
        if patcher not in streamings:
            applies = Streaming.applies_to(patcher)
            streamings[patcher] = Streaming(patcher, self.settings, self.run.record.note) if applies else None
        return streamings[patcher]

    def _casting(self, patcher: Any, hosts: CastingOf) -> CastingOf:
        streaming = self._streaming(patcher)
        return streaming.merges.casting(hosts) if streaming else hosts


def _with_outermost(wrappers: dict[str, Any], kind: str, key: str, wrapper: Any) -> dict[str, Any]:
    """The host nests wrappers in the order of their keys."""
    others = {other: each for other, each in wrappers.get(kind, {}).items() if other != key}
    return {**wrappers, kind: {key: [wrapper], **others}}
