"""The prompts that runs belong to: their workflows, how they end, and the word at start-up on those that never did."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from comfy.cli_args import args
from comfy_execution.graph import DynamicPrompt
from server import PromptServer

from ....files import is_file
from ....store.runs import KeptRun, kept_runs
from ..checkpoints import caches
from ..checkpoints.graph import ancestry, digest
from ..prompt_queue import running_submission

POLL_SECONDS = 0.25
LATEST_PROMPTS = 64


class Origin(NamedTuple):
    prompt_id: str
    sampler: str
    graph: str  # a digest of the sampler's node and all above it


_awaited: dict[KeptRun, Origin] = {}
_ended: set[str] = set()
_settling = threading.Lock()


def folder() -> Path:
    return caches.values().folder / "runs"


def workflow_of(prompt_id: str) -> Any:
    """A prompt from the API has none, and the frontend opens the prompt itself too."""
    if args.disable_metadata or not (submission := running_submission(prompt_id)):
        return None
    embedded = submission.extra_data.get("extra_pnginfo")
    return (embedded.get("workflow") if isinstance(embedded, dict) else None) or submission.prompt


def settle_later(run: KeptRun, prompt_id: str, graph: Any, sampler: str) -> None:
    """ComfyUI tells no node how its prompt ended, so a thread looks out for that."""

    def wait() -> None:
        while _awaited.get(run) is origin:
            time.sleep(POLL_SECONDS)
            settle()

    with _settling:
        origin = _awaited[run] = Origin(prompt_id, sampler, digest(ancestry(graph, sampler)))
    threading.Thread(target=wait, name="h3lean prompt", daemon=True).start()


def settle() -> None:
    """Goes through the prompts that have ended since the last call."""
    with _settling:
        history = PromptServer.instance.prompt_queue.get_history(max_items=LATEST_PROMPTS, map_function=dict)
        for prompt_id, ended in history.items():
            for run, origin in [] if prompt_id in _ended else list(_awaited.items()):
                if _settled(run, origin, prompt_id, ended):
                    del _awaited[run]
        _ended.clear()
        _ended.update(history)


def _settled(run: KeptRun, origin: Origin, prompt_id: str, ended: dict[str, Any]) -> bool:
    """A prompt that saved a file drops the run. After any other that succeeded, it is kept in silence."""
    messages, own = dict(ended["status"]["messages"] if ended["status"] else ()), prompt_id == origin.prompt_id
    if not (about := run.about()):
        return True
    if "execution_success" not in messages:
        # If the sampler had finished, ComfyUI holds its result, which a later prompt may save without running it.
        return own and not any(origin.sampler in each.get("executed", ()) for each in messages.values())
    cached = origin.sampler in messages["execution_cached"]["nodes"]
    if not (own or (cached and digest(ancestry(DynamicPrompt(ended["prompt"][2]), origin.sampler)) == origin.graph)):
        return False
    if _saved_a_file(ended["outputs"]):
        run.remove()
    else:
        with suppress(OSError):
            run.describe({**about, "delivered": True})
    return True


def announce_unfinished() -> None:
    for run in kept_runs(folder()):
        if (about := run.about()) and not about.get("delivered"):
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.last_used / 1e9))
            how = f"drag {run.workflow} into ComfyUI and run it" if is_file(run.workflow) else "run it with its seed"
            text = f"a run of {about.get('title')} was left unfinished on {when}. To carry on, {how}"
            logging.getLogger("h3lean").warning("h3lean: %s", text)


def _saved_a_file(outputs: dict[str, Any]) -> bool:
    """A preview's file is of type temp, and a restart deletes it."""
    shown = (items for output in outputs.values() for items in output.values() if isinstance(items, list))
    return any(isinstance(item, dict) and item.get("type") == "output" for items in shown for item in items)
