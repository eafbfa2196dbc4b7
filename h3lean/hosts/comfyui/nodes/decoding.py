"""The nodes between a finished sample and its video."""

from __future__ import annotations

from typing import Any

import comfy.model_management
from comfy_api.latest import io

from ....settings import CHOICES
from ..display import shown_result


def device_options() -> list[str]:
    return ["default", *(f"gpu:{index}" for index in range(len(comfy.model_management.get_all_torch_devices())))]


def vae_inputs(audio_tooltip: str = "H3's audio VAE. Without it the video is silent.") -> list[Any]:
    return [
        io.Vae.Input("vae", tooltip="H3's video VAE. It needs no H3 Lean VAE, except to pin it to a card."),
        io.Vae.Input("audio_vae", tooltip=audio_tooltip, optional=True),
    ]


def encoding_inputs() -> list[Any]:
    return [
        io.Float.Input(
            "crf",
            default=23.0,
            min=0.0,
            max=51.0,
            step=1.0,
            tooltip="The quality of H.264 and H.265: lower is better and larger.",
            advanced=True,
            optional=True,
        ),
        io.Combo.Input(
            "format",
            options=["h264", "h265", "prores", "lossless"],
            default="h264",
            tooltip="h264 plays everywhere. For editing: h265 has 10 bits, prores is ProRes 422 HQ, and lossless is "
            "16-bit FFV1. Save those three with H3 Lean Save Video.",
            optional=True,
        ),
    ]


def video_output() -> Any:
    return io.Video.Output(
        tooltip="A video at 24 fps. H3 Lean Save Video keeps it as it is. Save Video does so only for H.264 in MP4, "
        "with its settings on auto."
    )


class H3LeanVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanVAE",
            display_name="H3 Lean VAE",
            category="h3lean",
            description="Makes every node that uses this VAE free memory first and recover if it still runs out. "
            "The video VAE also decodes faster. Put it after the VAE loader.",
            search_aliases=["minimax vae oom", "h3 vae device", "pin vae"],
            inputs=[
                io.Vae.Input("vae", tooltip="MiniMax H3's video or audio VAE."),
                io.Combo.Input(
                    "device",
                    options=device_options(),
                    default="default",
                    tooltip="The card that this VAE runs on. default leaves it where the loader put it.",
                ),
                io.Combo.Input(
                    "kernels",
                    options=list(CHOICES["kernels"]),
                    default="auto",
                    tooltip="auto uses our kernels on an H100 or H200. kitchen uses the libraries', as every other "
                    "card does. no_triton also runs without Triton: choose it if Triton gives errors.",
                    advanced=True,
                    optional=True,
                ),
                io.String.Input(
                    "devices",
                    default="disabled",
                    tooltip="Spreads the video decode's tiles over several cards. It takes the same values as in "
                    "H3 Lean Multi-GPU: auto, a number, or a list such as cuda:0,cuda:2.",
                    advanced=True,
                    optional=True,
                ),
            ],
            outputs=[io.Vae.Output(tooltip="A copy of the VAE that shares its weights.")],
        )

    @classmethod
    def execute(cls, vae: Any, **options: str) -> io.NodeOutput:
        from ..decoding.vae import make_lean_vae

        return io.NodeOutput(make_lean_vae(vae, **options))


class H3LeanBarrier(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanBarrier",
            display_name="H3 Lean Barrier",
            category="h3lean",
            description="Releases the GPU memory of every model at this point of the graph, and keeps their copies "
            "in system RAM. H3 Lean VAE and H3 Lean Decode Video need no barrier.",
            search_aliases=["free vram", "unload models", "phase barrier"],
            inputs=[io.Latent.Input("av_latent", tooltip="Any latent. It passes through untouched.")],
            outputs=[io.Latent.Output("av_latent", tooltip="The same latent.")],
        )

    @classmethod
    def execute(cls, av_latent: dict[str, Any]) -> io.NodeOutput:
        from ..decoding.barrier import release_all

        return io.NodeOutput(av_latent, ui=shown_result(release_all()))


class H3LeanDecodeVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanDecodeVideo",
            display_name="H3 Lean Decode Video",
            category="h3lean",
            description="Decodes picture and sound straight into a video file, in the same RAM for any length. "
            "It replaces VAE Decode, VAE Decode Audio and Create Video. "
            "Connect it to Save Video or H3 Lean Save Video.",
            search_aliases=["minimax decode to file", "h3 decode mp4"],
            inputs=[
                io.Latent.Input("samples", tooltip="An H3 latent, with or without audio."),
                *vae_inputs(),
                *encoding_inputs(),
            ],
            outputs=[video_output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        from ..decoding import temporary

        return temporary.fingerprint()

    @classmethod
    def execute(
        cls, samples: dict[str, Any], vae: Any, audio_vae: Any = None, crf: float = 23.0, format: str = "h264"
    ) -> io.NodeOutput:
        from ..decoding.video import decode_to_file

        return io.NodeOutput(decode_to_file(samples, vae, audio_vae, format, crf))


NODES = [H3LeanVAE, H3LeanBarrier, H3LeanDecodeVideo]
