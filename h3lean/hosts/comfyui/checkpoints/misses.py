"""Saying why a checkpoint had nothing stored: what differs from the last result that it stored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import environment
from . import caches
from .graph import digest
from .upstream import Survey

MOST_CHANGES = 4
SHORT = 30  # characters of a value that is worth showing
MACHINE = ""

Account = dict[str, dict[str, str]]  # facts by node


def remember(survey: Survey, node_id: str) -> None:
    caches.write_note(_key(survey, node_id), _account(survey, node_id))


def explain(survey: Survey, node_id: str) -> str | None:
    old, new = caches.read_note(_key(survey, node_id)) or {}, _account(survey, node_id)
    if 2 * len(old.keys() & new.keys()) <= len(new) + 2:  # that was another workflow's node of this number
        return None
    changes = list(_changes(old, new))
    if not changes:
        return "Nothing changed, but the stored result was gone or damaged."
    more = f"; and {len(changes) - MOST_CHANGES} more" if changes[MOST_CHANGES:] else ""
    return f"Changed since it last stored: {'; '.join(changes[:MOST_CHANGES])}{more}."


def _changes(old: Account, new: Account) -> Iterator[str]:
    yield from (f"{node} is new" for node in new if node not in old)
    yield from (f"{node} is gone" for node in old if node not in new)
    for node in (each for each in new if each in old):
        for name, value in new[node].items():
            before, where = old[node].get(name), f" of {node}" if node else ""
            if before not in (None, value):
                yield f"{name}{where}" + (
                    f", from {before} to {value}" if max(len(before), len(value)) <= SHORT else ""
                )
        if added_or_dropped := old[node].keys() ^ new[node].keys():
            yield f"the inputs of {node}" if node else min(added_or_dropped)


def _account(survey: Survey, node_id: str) -> Account:
    account = {MACHINE: _shortened(environment.describe())}
    for each, found in survey.above(node_id):
        sources = {name: [survey.name_of(source), slot] for name, (source, slot) in survey.sources(each).items()}
        account[survey.name_of(each)] = _shortened({**found.facts, **sources})
    return account


def _shortened(facts: dict[str, Any]) -> dict[str, str]:
    """A digest is longer than `SHORT`, and so is never shown."""
    return {
        name: str(value) if isinstance(value, str | int | float) and len(str(value)) <= SHORT else digest(value)[:32]
        for name, value in facts.items()
    }


def _key(survey: Survey, node_id: str) -> str:
    return digest("last stored by", survey.graph.get_display_node_id(node_id))
