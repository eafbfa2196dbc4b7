"""The nodes that change how a model samples."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....settings import CHOICES, STEP_CACHE_THRESHOLD, Settings, Sparse
from ..display import shown_result


def _choice(name: str, tooltip: str, **options: Any) -> Any:
    default = getattr(Settings if hasattr(Settings, name) else Sparse, name)
    return io.Combo.Input(name, options=list(CHOICES[name]), default=default, tooltip=tooltip, **options)


class H3LeanModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        advanced = {"advanced": True, "optional": True}
        return io.Schema(
            node_id="H3LeanModel",
            display_name="H3 Lean Model",
            category="h3lean",
            description="Runs MiniMax H3 in far less GPU memory, and faster. Put it just before the guider.",
            search_aliases=["minimax low vram", "h3 chunk", "activation chunk"],
            inputs=[
                io.Model.Input(
                    "model", tooltip="A MiniMax H3 diffusion model. LoRAs may come before or after this node."
                ),
                _choice(
                    "attention",
                    "auto keeps a backend that you chose elsewhere, and otherwise takes the fastest exact kernel. "
                    "exact and int8 override that choice. int8 is faster and approximate.",
                ),
                _choice(
                    "memory",
                    "auto takes the fastest plan that fits. lowest trades a little speed for the least memory.",
                ),
                _choice(
                    "precision",
                    "On RTX 20, choose fp16: it is much faster there, and guarded against overflow. "
                    "On newer cards, leave it on auto.",
                    **advanced,
                ),
                _choice(
                    "kernels",
                    "auto uses our INT8 kernels on an H100 or H200. kitchen uses comfy-kitchen's, as every other card "
                    "does. no_triton also runs without Triton: choose it if Triton gives errors.",
                    **advanced,
                ),
                io.Float.Input(
                    "budget_gib",
                    default=0.0,
                    min=0.0,
                    max=1024.0,
                    step=0.01,  # the frontend rounds to the decimals of the step
                    tooltip="The most GPU memory to work in, in GiB, besides the model. 0 allows whatever is free.",
                    **advanced,
                ),
                io.Int.Input(
                    "heads_per_group",
                    default=0,
                    min=0,
                    max=56,
                    step=2,
                    tooltip="Attention heads computed at a time. 0 lets the planner choose.",
                    **advanced,
                ),
                io.Int.Input(
                    "chunk_tokens",
                    default=0,
                    min=0,
                    max=65536,
                    step=128,
                    tooltip="Tokens sent through a linear layer at a time. 0 lets the planner choose.",
                    **advanced,
                ),
                io.Boolean.Input(
                    "resume",
                    default=Settings.resume,
                    tooltip="Keeps each finished step on disk. After a cancel, an error or a crash, queue the same "
                    "run again and it carries on where it stopped.",
                    **advanced,
                ),
            ],
            outputs=[io.Model.Output(tooltip="The same model with the lean forward.")],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        from ..sampling.model import make_lean

        return io.NodeOutput(make_lean(model, **settings))


class H3LeanSparse(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanSparse",
            display_name="H3 Lean Sparse Attention",
            category="h3lean",
            description="Faster MiniMax H3 by skipping most video-to-video attention. It changes the picture. "
            "Text and audio always attend, and are attended, in full.",
            search_aliases=["minimax sparse", "sla", "sol attention"],
            inputs=[
                io.Model.Input("model", tooltip="A MiniMax H3 diffusion model, with or without H3 Lean Model."),
                _choice(
                    "method",
                    "sol adds one pooled term for each skipped block, and needs no training. "
                    "sla drops skipped blocks, as SLA LoRAs expect. vsa is for FastH3 checkpoints, and only for those.",
                ),
                io.Float.Input(
                    "density",
                    default=Sparse.density,
                    min=0.01,
                    max=1.0,
                    step=0.01,
                    tooltip="The share of key blocks that a video query attends exactly. 1 is dense.",
                ),
                _choice(
                    "steps", "middle keeps about the first and last sixth of the steps dense. all is sparse throughout."
                ),
                io.Int.Input(
                    "min_tokens",
                    default=Sparse.min_tokens,
                    min=0,
                    max=1_000_000,
                    tooltip="Shorter sequences stay dense, because they would gain little.",
                    advanced=True,
                ),
            ],
            outputs=[io.Model.Output(tooltip="The same model with the lean forward and sparse attention.")],
        )

    @classmethod
    def execute(cls, model: Any, **sparse: Any) -> io.NodeOutput:
        from ..sampling.model import make_lean

        return io.NodeOutput(make_lean(model, sparse=Sparse(**sparse)))


class H3LeanStepCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanStepCache",
            display_name="H3 Lean Step Cache",
            category="h3lean",
            description="Faster MiniMax H3 by skipping most of the model on steps that barely change the picture and "
            "the sound. It changes the result a little. Runs of fewer than ten steps are left as they are.",
            search_aliases=["minimax cache", "first block cache", "teacache", "easycache"],
            inputs=[
                io.Model.Input("model", tooltip="A MiniMax H3 diffusion model, with or without H3 Lean Model."),
                io.Float.Input(
                    "threshold",
                    default=STEP_CACHE_THRESHOLD,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="A step is skipped when it changes less than this, both over all and in the audio. "
                    "Higher is faster and further from the full result. 0 skips nothing.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The same model with the lean forward and the step cache.")],
        )

    @classmethod
    def execute(cls, model: Any, threshold: float) -> io.NodeOutput:
        from ..sampling.model import make_lean

        return io.NodeOutput(make_lean(model, step_cache=threshold))


class H3LeanMultiGPU(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanMultiGPU",
            display_name="H3 Lean Multi-GPU",
            category="h3lean",
            description="Spreads each block of MiniMax H3 over several GPUs. None of the others holds the model.",
            search_aliases=["minimax parallel", "attention parallel", "sequence parallel", "multigpu"],
            inputs=[
                io.Model.Input("model", tooltip="A MiniMax H3 diffusion model, with or without H3 Lean Model."),
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="auto takes up to four cards, if they speed the job up. A number such as 2, 3 or 4 demands "
                    "that many, the model's own included. A list such as cuda:0,cuda:2 names them. Or disabled.",
                ),
                io.Int.Input(
                    "min_sequence_length",
                    default=Settings.min_sequence_length,
                    min=0,
                    max=1_000_000,
                    tooltip="With auto, sequences of fewer tokens stay on one card.",
                    advanced=True,
                ),
                _choice(
                    "split",
                    "heads gives the other cards only attention, and no weights. blocks gives them a share of the "
                    "tokens too, and one block's weights at a time. auto takes the faster.",
                    advanced=True,
                    optional=True,
                ),
            ],
            outputs=[io.Model.Output(tooltip="The same model with the lean forward, on several cards.")],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        from ..sampling.model import make_lean

        return io.NodeOutput(make_lean(model, **settings))


class H3LeanCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanCompare",
            display_name="H3 Lean Compare",
            category="h3lean",
            description="Shows how far an approximate mode moved a sample, for video and audio separately.",
            is_output_node=True,
            inputs=[
                io.Latent.Input("reference", tooltip="The sample with dense, exact attention."),
                io.Latent.Input("samples", tooltip="The same prompt, seed and steps in the mode to judge."),
            ],
            outputs=[io.String.Output(tooltip="The comparison as text. It is also shown on the node.")],
        )

    @classmethod
    def execute(cls, reference: dict[str, Any], samples: dict[str, Any]) -> io.NodeOutput:
        from ....compare import describe_difference

        text = describe_difference(samples["samples"].unbind(), reference["samples"].unbind())
        return io.NodeOutput(text, ui=shown_result(text))


NODES = [H3LeanModel, H3LeanSparse, H3LeanStepCache, H3LeanMultiGPU, H3LeanCompare]
