"""Sampling the miniature model in real ComfyUI. Nothing here imports it before a test runs."""

from support import CLIP, TEXT_TOKENS

from h3lean.bench import in_comfyui, synthetic

ROUNDING = 2e-5


def conditioning(**extras):
    return [[synthetic.text_states(synthetic.MINIATURE.widths.hidden, TEXT_TOKENS), extras]]


def sample(patcher, clip=CLIP, steps=1, **extras):
    return in_comfyui.sample(patcher, clip, steps, conditioning(**extras))


def lean(patcher, **settings):
    from h3lean.hosts.comfyui.sampling.model import make_lean

    return make_lean(patcher, **settings)


def record(patcher):
    return patcher.get_attachment("h3lean").run.record


def blocks(patcher):
    return patcher.model.diffusion_model.blocks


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
