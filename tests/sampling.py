"""Sampling the miniature model in real ComfyUI. Nothing here imports it before a test runs."""

import functools
import importlib
import operator

import pytest
import torch
from support import CLIP, TEXT_TOKENS, randn

from h3lean.bench import in_comfyui, synthetic

ROUNDING = 2e-5


def needs(module, name):
    """Skips on a release that lacks it."""
    try:
        operator.attrgetter(name)(importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError):
        pytest.skip(f"this ComfyUI has no {name}")


def conditioning(**extras):
    return [[synthetic.text_states(synthetic.MINIATURE.widths.hidden, TEXT_TOKENS), extras]]


def references():
    return {
        "minimax_token_tags": torch.tensor([1] * 7 + [0] * 20 + [1] * 13),
        "minimax_keyframes": [{"resolved_frame_index": 0, "latent": randn(1, 24, 1, 10, 12).cpu()}],
        "minimax_refs": [
            {"kind": "image", "latent_h": 8, "latent_w": 6, "latent": randn(1, 24, 1, 8, 6).cpu()},
            {"kind": "audio", "ref_audio_t": 9, "audio_latent": randn(1, 32, 2, 9).cpu()},
        ],
    }


def sample(patcher, clip=CLIP, steps=1, **extras):
    return in_comfyui.sample(patcher, clip, steps, conditioning(**extras))


def lean(patcher, **settings):
    from h3lean.hosts.comfyui.sampling.model import make_lean

    return make_lean(patcher, **settings)


def record(patcher):
    return patcher.get_attachment("h3lean").run.record


def blocks(patcher):
    return patcher.model.diffusion_model.blocks


def with_own_attention(patcher):
    """Like the low-VRAM and Sage nodes: a patch on each attention's forward, which projects for itself."""
    patcher = patcher.clone()
    for index, block in enumerate(blocks(patcher)):
        forward = functools.partial(lambda attn, x, **options: type(attn).forward(attn, x, **options), block.attn)
        patcher.add_object_patch(f"diffusion_model.blocks.{index}.attn.forward", forward)
    return patcher


def cancel_in_attention(model):
    """Returns a list that grows by one with each attention call."""
    import comfy.model_management as management

    calls = []

    def cancel_then_attend(attend, *args, **kwargs):
        calls.append(management.interrupt_current_processing())
        return attend(*args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = cancel_then_attend
    return calls


def watch_rows(monkeypatch, kind, method="forward"):
    """Record how many rows each call gets, on a class whose `method` we never replace."""
    rows, original = [], getattr(kind, method)

    def watched(self, x, *args, **kwargs):
        rows.append(len(x))
        return original(self, x, *args, **kwargs)

    monkeypatch.setattr(kind, method, watched)
    return rows
