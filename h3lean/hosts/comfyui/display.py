"""Text on a node, which web/results.js shows, and in the run's history. Without a server, nothing is shown."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any

from comfy_api.latest import ui
from comfy_execution.utils import get_executing_context

from .checkpoints.graph import class_of, links, running_graph
from .environment import is_ours
from .prompt_queue import running_submission

KEY = "h3lean_texts"

# By running prompt, since one that is sent again from /history brings that day's texts along.
_texts: weakref.WeakKeyDictionary[Any, dict[str, dict[str, str]]] = weakref.WeakKeyDictionary()


def show_on_running_node(text: str) -> None:
    _show(text, lambda _, running: running)


def show_on_model_node(text: str) -> None:
    _show(text, _model_node)


def shown_result(text: str) -> ui.PreviewText:
    """For a node that has text to return: on the node, in the log and among the run's outputs."""
    running = get_executing_context()
    where = f"node {running_graph().get_display_node_id(running.node_id)}: " if running else ""
    logging.getLogger("h3lean").info("h3lean: %s%s", where, text)
    show_on_running_node(text)
    return ui.PreviewText(text)


def _show(text: str, choose: Callable[[Any, str], str]) -> None:
    """It replaces what the running node said there before."""
    if not (running := get_executing_context()):
        return
    from server import PromptServer

    graph, server = running_graph(), PromptServer.instance
    node, author = map(graph.get_display_node_id, (choose(graph, running.node_id), running.node_id))
    message = {"prompt_id": running.prompt_id, "node": node, "author": author, "ran": running.node_id, "text": text}
    if submission := running_submission(running.prompt_id):
        # A node's outputs are closed once it has run, and a model node runs before its sampler. This goes into
        # /history too, even if the run fails. It is replaced whole, since the server's thread may be reading it.
        texts = _texts.get(graph, {})
        submission.extra_data[KEY] = _texts[graph] = {**texts, node: {**texts.get(node, {}), author: text}}
    if server.client_id is not None:  # otherwise it would go to every open page
        server.send_sync(KEY, message, server.client_id)


def _model_node(graph: Any, sampler: str) -> str:
    """Looked up each time, because ComfyUI hands a cached model to a node of any id."""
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
