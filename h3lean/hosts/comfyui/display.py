"""Text on a node in the frontend. Without a server, nothing is shown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy_execution.utils import get_executing_context

from .environment import is_ours


def show_on_running_node(text: str) -> None:
    _show(text, lambda _, running: running)


def show_on_model_node(text: str) -> None:
    _show(text, _model_node)


def _show(text: str, choose: Callable[[Any, str], str]) -> None:
    if not (running := get_executing_context()):
        return
    from comfy_execution.progress import get_progress_state
    from server import PromptServer

    graph, server = get_progress_state().dynprompt, PromptServer.instance
    server.send_progress_text(text, graph.get_display_node_id(choose(graph, running.node_id)), server.client_id)


def _model_node(graph: Any, sampler: str) -> str:
    """Looked up each time, because ComfyUI hands a cached model to a node of any id."""
    from .checkpoints.graph import class_of, links

    queue = [sampler]
    for node_id in queue:
        for source, slot in links(graph.get_node(node_id)).values():
            node_class = class_of(graph.get_node(source))
            kind = node_class.RETURN_TYPES[slot]
            if kind == "MODEL" and is_ours(node_class):
                return source
            if kind not in ("LATENT", "CONDITIONING", "SIGMAS") and source not in queue:
                queue.append(source)
    return sampler
