"""The check of the scaling model: the schedule of ComfyUI-MiniMaxH3-Parallel 0.1.0, against that pack's own table.

    python -m benchmarks.published

Its author measured 93,312 tokens on four RTX PRO 6000 cards. The model gets only the times for one card.
"""

from __future__ import annotations

from h3lean.bench.measure import print_table

from .timeline import LINKS, MAIN, Timeline, replay

HEADS, VALUES = 56, 93_312 * 128
ATTENTION_MS = {1: 534.4, 2: 326.6, 3: 235.7, 4: 197.2}
STEP_SECONDS = {1: 38.45, 2: 25.56, 3: 21.08, 4: 19.00}
MEMORY_BYTES_PER_MS = 1.79e9  # by the card's data sheet


def attention_timeline(cards: int) -> Timeline:
    """The first card rounds Q, K and V to INT8, sends each other card its heads in turn, and reorders the results."""
    rounding, reordering = (size * HEADS * VALUES / MEMORY_BYTES_PER_MS for size in (3 * (2 + 1), 2 + 2))
    per_head = (ATTENTION_MS[1] - rounding - reordering) / HEADS
    heads = [HEADS // cards + (card < HEADS % cards) for card in range(cards)]
    timeline: Timeline = [("work", MAIN, rounding), ("event", MAIN, "rounded"), ("wait", (0, "outgoing"), "rounded")]
    timeline.append(("work", MAIN, heads[0] * per_head))
    for card in range(1, cards):
        work, outgoing = (card, "work"), (card, "outgoing")
        timeline += [("copy", 0, card, 3 * heads[card] * VALUES), ("event", (0, "outgoing"), "sent")]
        timeline += [("wait", work, "sent"), ("work", work, heads[card] * per_head), ("event", work, "attended")]
        timeline += [("wait", outgoing, "attended"), ("copy", card, 0, 2 * heads[card] * VALUES)]
        timeline += [("event", outgoing, "returned"), ("wait", MAIN, "returned")]
    return [*timeline, ("work", MAIN, reordering), ("event", MAIN, "end")]


def speedups() -> list[dict[str, float]]:
    rows = []
    for cards in (2, 3, 4):
        attention = replay(attention_timeline(cards), LINKS["PCIe 5"])["end"]
        step = STEP_SECONDS[1] + 50 * (attention - ATTENTION_MS[1]) / 1000
        rows.append(
            {
                "cards": cards,
                "step, published": round(STEP_SECONDS[1] / STEP_SECONDS[cards], 2),
                "step, modelled": round(STEP_SECONDS[1] / step, 2),
                "attention, published": round(ATTENTION_MS[1] / ATTENTION_MS[cards], 2),
                "attention, modelled": round(ATTENTION_MS[1] / attention, 2),
            }
        )
    return rows


if __name__ == "__main__":
    print_table([list(speedups()[0]), *([str(value) for value in row.values()] for row in speedups())])
