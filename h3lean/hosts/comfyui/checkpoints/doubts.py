"""Why a node may give another result although its inputs are the same."""

from __future__ import annotations

import re
from typing import Any

from ....errors import CheckpointError
from .. import environment
from . import named_files
from .graph import class_of, links

PATH_INPUT = re.compile(r"file|path|folder|dir(ectory)?$|_name$|url", re.IGNORECASE)
SAYING_NOTHING = (False, [False], [True], [None], [""])  # no fingerprint, or one that nobody computed
WIDGET_TYPES = ("STRING", "COMBO", "INT", "FLOAT", "BOOLEAN")
UNTRUSTED = (
    "another pack's node may read files or draw random numbers. "
    "If this one depends only on its inputs and the files that they name, turn on trust_other_packs"
)


def is_foreign(node: dict[str, Any]) -> bool:
    return not (environment.is_core(class_of(node)) or environment.is_ours(class_of(node)))


def check(node: dict[str, Any], fingerprint: Any) -> tuple[list[named_files.Reference], bool]:
    """Raises if the node depends on something unseen.

    Returns what its computed inputs could name, and whether it has to be taken on trust.
    """
    node_class = class_of(node)
    if environment.is_ours(node_class):
        return [], False
    if getattr(node_class, "NOT_IDEMPOTENT", False):
        raise CheckpointError("it says that equal inputs give different results")
    # Asking a loader for its inputs lists its whole folder.
    schema = node_class.INPUT_TYPES() if links(node) or is_foreign(node) else {}
    declared = named_files.declared_inputs(schema)
    computed = {name: declared[name] for name in links(node) if name in declared and _is_widget(declared[name])}
    hidden = schema.get("hidden")
    if re.search("DYNPROMPT|EXECUTION_LIST", str(hidden)):
        raise CheckpointError("it steers the running graph")
    if name := next((name for name, spec in computed.items() if _takes_a_file(name, spec)), None):
        raise CheckpointError(f"its {name} is computed, so the file cannot be known beforehand")
    # A fingerprint is made from widgets alone, so it says nothing about inputs that are computed or hidden.
    needs_trust = is_foreign(node) and bool(fingerprint in SAYING_NOTHING or computed or hidden)
    return [named_files.EMBEDDINGS] if any(spec[0] == "STRING" for spec in computed.values()) else [], needs_trust


def plain(value: Any, complaint: str) -> Any:
    """As JSON. NaN and objects equal nothing, here as in ComfyUI's own cache."""
    if isinstance(value, list | tuple):
        return [plain(item, complaint) for item in value]
    if isinstance(value, dict):
        return sorted((repr(name), plain(item, complaint)) for name, item in value.items())
    if isinstance(value, bool | int | float | str | bytes | None) and value == value:
        return repr(value)
    raise CheckpointError(complaint)


def _is_widget(spec: Any) -> bool:
    return isinstance(spec[0], list | tuple) or str(spec[0]) in WIDGET_TYPES


def _takes_a_file(name: str, spec: Any) -> bool:
    if spec[0] == "STRING":
        return bool(PATH_INPUT.search(name)) and "prefix" not in name
    return any(named_files.FILE_NAME.fullmatch(each) for each in named_files.options_of(spec))
