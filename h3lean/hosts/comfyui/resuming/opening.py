"""Finding the journal of the run that a sampler node begins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy_execution.utils import get_executing_context
from torch import Tensor

from ....errors import CheckpointError
from ....geometry import Clip
from ....sampling.journal import Journal
from ....sampling.report import count
from ....settings import Settings
from ....store.runs import KeptRun, kept_runs, run_with
from ....units import GIB
from ..checkpoints.graph import CHECKPOINT, class_of, digest, running_graph
from . import prompts
from .identity import NOISE, dials_of, identify

MOST_CHANGES = 3


def open_journal(
    guider: Any, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings, note: Callable[[str], None]
) -> Journal | None:
    """`args` and `kwargs` are those of the guider's `outer_sample`. Outside a prompt, nothing is kept."""
    if not (settings.resume and (running := get_executing_context())):
        return None
    names = "noise", "latent_image", "sampler", "sigmas", "denoise_mask", "callback", "disable_pbar", "seed"
    given, graph = {**dict(zip(names, args, strict=False)), **kwargs}, running_graph()
    inputs = {
        NOISE: [given.get("noise"), given.get("seed")],
        "the latent or its mask": [given.get(name) for name in ("latent_image", "denoise_mask", "latent_shapes")],
        "the schedule": given.get("sigmas"),
    }
    try:
        if guider.model_patcher.get_additional_models_with_key("multigpu"):
            raise CheckpointError("ComfyUI's own multi-GPU node evaluates the model in no fixed order")
        prompts.settle()  # or the prompt before might drop this run under our feet
        identity = identify(graph, running.node_id, settings, guider.conds, inputs)
    except Exception as error:  # other packs' code runs in this, and sampling can do without it
        note(f"this run cannot be resumed, as {error}")
        return None

    kept, workflow = run_with(prompts.folder(), digest(identity.facts)), prompts.workflow_of(running.prompt_id)
    about = {"prompt": running.prompt_id, "title": _title(given), "facts": identity.facts, "dials": dials_of(settings)}
    earlier = kept.about()
    if earlier.get("delivered") and earlier.get("dials") != about["dials"]:  # they may round differently
        kept.remove()
    if not earlier and (changes := _changes(identity.facts, running.prompt_id)):
        note(f"an unfinished run with this seed starts anew, as this has changed: {changes}")
    journal = Journal(kept, _limit(graph), note, lambda: _introduce(kept, about, workflow))
    journal.doubted = identity.doubted
    prompts.settle_later(kept, running.prompt_id, graph, running.node_id)
    return journal


def _introduce(kept: KeptRun, about: dict[str, Any], workflow: Any) -> None:
    kept.describe(about, workflow)
    if workflow is None:
        kept.workflow.unlink(missing_ok=True)


def _title(given: dict[str, Any]) -> str:
    shapes, sigmas = given.get("latent_shapes"), given.get("sigmas")
    clip = Clip.of_latent(*shapes[0][2:]) if shapes and len(shapes[0]) == 5 else "H3"
    return f"{clip} in {count(sigmas[1:], 'step')}" if isinstance(sigmas, Tensor) else str(clip)


def _changes(facts: dict[str, str], prompt_id: str) -> str | None:
    """Since the latest unfinished run of another prompt with the same noise."""
    for about in (run.about() for run in kept_runs(prompts.folder())):
        old = about.get("facts")
        unfinished = about.get("prompt") != prompt_id and not about.get("delivered")
        if unfinished and isinstance(old, dict) and old.get(NOISE) == facts[NOISE]:
            return "; ".join([name for name in {**old, **facts} if old.get(name) != facts.get(name)][:MOST_CHANGES])
    return None


def _limit(graph: Any) -> int:
    """That of the prompt's checkpoints, if they set one."""
    nodes = (node for node in graph.original_prompt.values() if node["class_type"] == CHECKPOINT)
    limits = [limit for node in nodes if isinstance(limit := node["inputs"].get("limit_gib"), int | float)]
    return int(min(limits, default=class_of({"class_type": CHECKPOINT}).DEFAULT_GIB) * GIB)
