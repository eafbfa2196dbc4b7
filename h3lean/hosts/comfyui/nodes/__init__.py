"""Node schemas. The engine is imported when a node first runs, to keep start-up short."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from ..resuming.prompts import announce_unfinished
from . import checkpoints, decoding, films, replaced, sampling, text

NODES = [*sampling.NODES, *text.NODES, *decoding.NODES, *films.NODES, *checkpoints.NODES]


class H3LeanExtension(ComfyExtension):
    async def on_load(self) -> None:
        announce_unfinished()
        checkpoints.watch_prompts()
        checkpoints.serve_saved_latents()
        films.order_prompts()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [*NODES, *replaced.stand_ins()]
