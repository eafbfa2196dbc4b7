"""`H3LeanDecodeSegments`: finding a film's segments, once the prompt has saved its own."""

from __future__ import annotations

import functools
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from comfy_execution.graph import DynamicPrompt

from ....errors import CheckpointError
from ....files import stamp
from ....store import names
from ....vae.film import Film, Segment, Streams
from ..checkpoints import latents
from ..checkpoints.graph import ancestry, constant, links
from ..checkpoints.saving import SAVERS

AFTER = "h3lean_after_"  # starts the name of an input that only makes the node wait


def saved_film(prefix: str, first: int, last: int, overlap_frames: int) -> Film:
    """A `last` of 0 is the last that is saved."""
    root, name = latents.place_of(prefix)
    if 0 < last < first:
        raise CheckpointError(f"last_segment is {last}, which is before first_segment, {first}.")
    saved = names.saved_segments(root, name)
    if not saved:
        raise CheckpointError(f"No segment is saved under {prefix!r} in {root}. Use H3 Lean Save Latent's prefix.")
    wanted = range(first, (last or max(first, *saved)) + 1)
    if missing := sorted(set(wanted) - set(saved)):
        raise CheckpointError(
            f"The film {prefix!r} lacks segment {names.spans_of(missing)}. Saved segments: {names.spans_of(saved)}. "
            "Save what is missing, or choose a part with first_segment and last_segment."
        )
    segments = [Segment.checked(f"Segment {each}", functools.partial(_streams, prefix, each)) for each in wanted]
    return Film(segments, overlap_frames)


def _streams(prefix: str, segment: int) -> Streams:
    return latents.read(prefix, segment, 0)[1].streams


def wait_for_savers(prompt: dict[str, Any], node_id: str) -> None:
    """Links the node to each that may save one of its segments. ComfyUI then runs those first, and follows them."""
    inputs, graph = prompt[node_id]["inputs"], DynamicPrompt(prompt)
    for name in [name for name in inputs if name.startswith(AFTER)]:  # a prompt taken from a video's metadata
        del inputs[name]
    for saver, node in prompt.items():
        if node.get("class_type") in SAVERS and node_id not in ancestry(graph, saver):
            films = _first_file(graph, node_id), _first_file(graph, saver)
            if None in films or films[0] == films[1]:
                inputs[AFTER + saver] = [saver, 0]


def file_stamps(graph: Any, node_id: str) -> Any:
    """Of the segments that the prompt does not save itself. Its own would differ after the run, for no reason."""
    if (film := _first_file(graph, node_id)) is None:
        return secrets.token_hex()  # so the node runs every time
    savers = [link[0] for name, link in links(graph.get_node(node_id)).items() if name.startswith(AFTER)]
    own = [constant(graph, saver, "segment_index") for saver in savers if _first_file(graph, saver) == film]
    root, name = latents.place_of(constant(graph, node_id, "filename_prefix"))
    first, last = constant(graph, node_id, "first_segment") or 1, constant(graph, node_id, "last_segment")
    others = (each for each in names.saved_segments(root, name) if first <= each <= (last or each) and each not in own)
    return [film, *((each, stamp(names.find(root, name, each))) for each in others)]


def first_file(prefix: str) -> Path:
    """The same for all ways to type one prefix."""
    return names.path_of(*latents.place_of(prefix), 1)


def _first_file(graph: Any, node_id: str) -> Path | None:
    """None if the prefix is computed, or is one that the node's own check will refuse."""
    prefix = constant(graph, node_id, "filename_prefix")
    with suppress(CheckpointError):
        return None if prefix is None else first_file(str(prefix))
    return None
