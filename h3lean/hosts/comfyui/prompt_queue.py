"""What ComfyUI's server holds of the prompt that is running."""

from __future__ import annotations

from typing import Any, NamedTuple


class Submission(NamedTuple):
    prompt: dict[str, Any]
    extra_data: dict[str, Any]  # the server's own, which goes into /history when the prompt ends


def running_submission(prompt_id: str) -> Submission | None:
    from server import PromptServer

    running, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return next((Submission(prompt, extra) for _, each, prompt, extra, *_ in running if each == prompt_id), None)
