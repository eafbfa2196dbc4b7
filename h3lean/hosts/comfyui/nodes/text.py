"""The node between the text encoder's loader and the prompt."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io


class H3LeanTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanTextEncoder",
            display_name="H3 Lean Text Encoder",
            category="h3lean",
            description="Encodes prompts and reference pictures faster and in less memory, and recovers if memory "
            "runs out. Put it after Load CLIP.",
            search_aliases=["minimax clip", "h3 qwen", "fast text encoder"],
            inputs=[io.Clip.Input("clip", tooltip="MiniMax H3's text encoder, with or without LoRAs.")],
            outputs=[io.Clip.Output(tooltip="A copy of the text encoder that shares its weights.")],
        )

    @classmethod
    def execute(cls, clip: Any) -> io.NodeOutput:
        from ..text.clip import make_lean_clip

        return io.NodeOutput(make_lean_clip(clip))


NODES = [H3LeanTextEncoder]
