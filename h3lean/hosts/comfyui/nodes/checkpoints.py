"""The nodes that keep latents and conditioning on disk."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web
from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ....errors import CheckpointError
from ....store import names
from ..checkpoints import named_files
from ..checkpoints.graph import CHECKPOINT, running_graph
from ..display import show_on_running_node, shown_result


def _file_inputs(prefix_tooltip: str) -> list[Any]:
    return [
        io.String.Input("filename_prefix", default=names.OURS.default, tooltip=prefix_tooltip),
        io.Int.Input(
            "segment_index",
            default=1,
            min=names.SEGMENTS[0],
            max=names.SEGMENTS[-1],
            tooltip="Which part of a long video this is. Each prefix and segment has one file.",
        ),
    ]


def check_prefix(prefix: Any, check: Callable[[str], Any]) -> bool | str:
    try:
        if prefix is not None:  # otherwise it is computed
            check(str(prefix))
    except CheckpointError as error:
        return str(error)
    return True


def _running() -> tuple[Any, str]:
    return running_graph(), get_executing_context().node_id


class H3LeanSaveLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        advanced = {"advanced": True, "optional": True}
        return io.Schema(
            node_id="H3LeanSaveLatent",
            display_name="H3 Lean Save Latent",
            category="h3lean",
            description="Saves an H3 latent with its audio and noise masks, and passes it on. "
            "A file that had the name before is kept in the subfolder earlier.",
            search_aliases=["save av latent", "pass 1 checkpoint", "一采检查点"],
            is_output_node=True,
            inputs=[
                io.Latent.Input("samples", tooltip="An H3 audio-video latent."),
                *_file_inputs(
                    "The start of the file's name, under ComfyUI's output folder. It may include subfolders, "
                    "and tokens such as %date:yyyy-MM-dd% or %KSampler.seed%."
                ),
                io.Int.Input(
                    "frames",
                    default=0,
                    min=0,
                    max=names.MOST_FRAMES,
                    tooltip="The frame count to label the file with, for Myang's loader. 0 writes the true one.",
                    **advanced,
                ),
                io.Boolean.Input(
                    "myang_name",
                    default=False,
                    tooltip="Name the file as the Myang pack does, so that its loader finds it too.",
                    **advanced,
                ),
            ],
            outputs=[io.Latent.Output(tooltip="The same latent.")],
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: Any) -> bool | str:
        from ..checkpoints import saving

        return check_prefix(filename_prefix, saving.require_writable)

    @classmethod
    async def fingerprint_inputs(cls, **_: Any) -> str:
        from ..checkpoints import saving

        return await saving.fingerprint(*_running())

    @classmethod
    def execute(
        cls, samples: Any, filename_prefix: str, segment_index: int, frames: int = 0, myang_name: bool = False
    ) -> io.NodeOutput:
        from ..checkpoints import saving

        text = saving.save(*_running(), samples, filename_prefix, segment_index, frames, myang_name)
        return io.NodeOutput(samples, ui=shown_result(text))


class H3LeanLoadLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanLoadLatent",
            display_name="H3 Lean Load Latent",
            category="h3lean",
            description="Loads an H3 latent that H3 Lean Save Latent, a failed decode, ComfyUI or another pack saved.",
            search_aliases=["load av latent", "pass 1 checkpoint", "一采检查点"],
            inputs=[
                *_file_inputs(
                    "The prefix that the latent was saved with. Or paste a file's name or path, in ComfyUI's output "
                    "or input folder; segment_index is then not used."
                ),
                io.Int.Input(
                    "expected_frames",
                    default=0,
                    min=0,
                    max=names.MOST_FRAMES,
                    tooltip="A file with another number of frames is refused. 0 takes any.",
                ),
            ],
            outputs=[io.Latent.Output(tooltip="The latent as it was saved, on the CPU.")],
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: Any) -> bool | str:
        from ..checkpoints import loading

        return check_prefix(filename_prefix, loading.state_of)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> Any:
        from ..checkpoints import loading

        return loading.fingerprint(*_running())

    @classmethod
    def execute(cls, filename_prefix: str, segment_index: int, expected_frames: int) -> io.NodeOutput:
        from ..checkpoints import loading

        samples, text = loading.load(*_running(), filename_prefix, segment_index, expected_frames)
        return io.NodeOutput(samples, ui=shown_result(text))


class H3LeanCheckpoint(io.ComfyNode):
    DEFAULT_GIB = 8.0

    @classmethod
    def define_schema(cls) -> io.Schema:
        kind = io.MatchType.Template("value", [io.Latent, io.Conditioning])
        return io.Schema(
            node_id="H3LeanCheckpoint",
            display_name="H3 Lean Checkpoint",
            category="h3lean",
            description="Runs what is above it once. While nothing there changes, also after a restart, "
            "the result is read from disk and no model is loaded for it.",
            search_aliases=["cache latent", "cache conditioning", "disk cache"],
            enable_expand=True,
            inputs=[
                io.MatchType.Input("value", kind, lazy=True, tooltip="A latent, or conditioning."),
                io.Int.Input(
                    "take",
                    default=1,
                    min=1,
                    max=1_000_000,
                    optional=True,
                    tooltip="Raise this to run the nodes above again although nothing changed.",
                ),
                io.Boolean.Input(
                    "trust_other_packs",
                    default=False,
                    optional=True,
                    tooltip="Store results of other packs' nodes too. Only right if they depend on nothing but their "
                    "inputs and the files that these name: no wildcard files, clocks, network or unseeded randomness.",
                ),
                io.Float.Input(
                    "limit_gib",
                    default=cls.DEFAULT_GIB,
                    min=0.0,
                    max=100_000.0,
                    step=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="The size of the cache that all checkpoints share. What was used longest ago goes first. "
                    "Latents saved by name are no part of it.",
                ),
            ],
            outputs=[io.MatchType.Output(kind, display_name="value", tooltip="The same value.")],
        )

    @classmethod
    async def fingerprint_inputs(cls, **_: Any) -> str:
        from ..checkpoints import checkpoint

        return await checkpoint.fingerprint(*_running())

    @classmethod
    async def check_lazy_status(cls, take: int = 1, trust_other_packs: bool = False, **_: Any) -> list[str]:
        from ..checkpoints import checkpoint

        decision = await checkpoint.decide(*_running(), take, trust_other_packs)
        if decision.stored is not None or decision.copies:
            return []
        show_on_running_node(f"Computing. {decision.why_missed or ''}")
        return ["value"]

    @classmethod
    async def execute(
        cls, value: Any, take: int = 1, trust_other_packs: bool = False, limit_gib: float = DEFAULT_GIB
    ) -> io.NodeOutput:
        from ..checkpoints import checkpoint

        graph, node_id = _running()
        if copies := (await checkpoint.decide(graph, node_id, take, trust_other_packs)).copies:
            return io.NodeOutput([list(copies)[-1], 0], expand=copies)
        value, text = await checkpoint.finish(graph, node_id, value, limit_gib)
        return io.NodeOutput(value, ui=shown_result(text))


def watch_prompts() -> None:
    """Hooks these nodes into the server."""

    def on_prompt(request: dict[str, Any]) -> dict[str, Any]:
        """Any prompt can leave a model in ComfyUI's memory, so a checkpoint must know how its file was then."""
        graph = request.get("prompt", {}).values()
        named_files.watch(graph)
        if any(node.get("class_type") == CHECKPOINT for node in graph):
            for node in graph:  # one that was taken from an image's metadata still has the fingerprints of that day
                node.pop("is_changed", None)
        return request

    PromptServer.instance.add_on_prompt_handler(on_prompt)


def serve_saved_latents() -> None:
    PromptServer.instance.routes.get("/h3lean/latents")(_saved_latents)


async def _saved_latents(_: web.Request) -> web.Response:
    from ..checkpoints import picker

    return web.json_response(await asyncio.to_thread(picker.saved_latents))


NODES = [H3LeanSaveLatent, H3LeanLoadLatent, H3LeanCheckpoint]
