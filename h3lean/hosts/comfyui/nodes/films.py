"""The nodes that lead from one shot to the next, and from all of them to a film."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui
from server import PromptServer

from ....store import names
from ..checkpoints.graph import running_graph
from .checkpoints import check_prefix
from .decoding import encoding_inputs, vae_inputs, video_output


class H3LeanLastFrames(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanLastFrames",
            display_name="H3 Lean Last Frames",
            category="h3lean",
            description="Decodes only the end of a clip, with its sound, to start the next shot from.",
            search_aliases=["h3 continue video", "last frame", "extend video"],
            inputs=[
                io.Latent.Input("samples", tooltip="An H3 latent, with or without audio."),
                *vae_inputs("H3's audio VAE. Without it there is no sound."),
                io.Int.Input(
                    "frames",
                    default=1,
                    min=1,
                    max=names.MOST_FRAMES,
                    tooltip="1 for first_frame. For Add Guide, 5, 22, 39 and so on carry motion and sound over too.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip="The last frames, exactly as a whole decode gives them."),
                io.Audio.Output(tooltip="The sound during those frames."),
            ],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], vae: Any, audio_vae: Any = None, frames: int = 1) -> io.NodeOutput:
        from ..decoding.video import last_frames

        return io.NodeOutput(*last_frames(samples, vae, audio_vae, frames))


class H3LeanDecodeSegments(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        bounds = {"max": names.SEGMENTS[-1], "advanced": True, "optional": True}
        return io.Schema(
            node_id="H3LeanDecodeSegments",
            display_name="H3 Lean Decode Segments",
            category="h3lean",
            description="Decodes the segments that H3 Lean Save Latent saved into one video, in the same memory for "
            "any number of them. It waits for those that this workflow saves.",
            search_aliases=["h3 join segments", "long video", "concatenate shots"],
            inputs=[
                *vae_inputs(),
                io.String.Input(
                    "filename_prefix",
                    default=names.OURS.default,
                    tooltip="The prefix that the segments were saved under.",
                ),
                io.Int.Input(
                    "overlap_frames",
                    default=0,
                    min=0,
                    max=names.MOST_FRAMES,
                    tooltip="How many frames each later segment repeats from the one before. They are dropped. "
                    "Use the value of frames in H3 Lean Last Frames.",
                ),
                *encoding_inputs(),
                io.Int.Input(
                    "first_segment", default=1, min=1, tooltip="The segment that the film starts with.", **bounds
                ),
                io.Int.Input(
                    "last_segment",
                    default=0,
                    min=0,
                    tooltip="The one that it ends with. 0 is the last saved.",
                    **bounds,
                ),
            ],
            outputs=[video_output()],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: Any) -> bool | str:
        from ..decoding import segments

        return check_prefix(filename_prefix, segments.first_file)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        from ..decoding import segments, temporary

        return temporary.fingerprint(segments.file_stamps(running_graph(), cls.hidden.unique_id))

    @classmethod
    def execute(
        cls,
        vae: Any,
        filename_prefix: str,
        overlap_frames: int = 0,
        audio_vae: Any = None,
        crf: float = 23.0,
        format: str = "h264",
        first_segment: int = 1,
        last_segment: int = 0,
        **_waited_for: Any,
    ) -> io.NodeOutput:
        from ..decoding.segments import saved_film
        from ..decoding.video import film_to_file

        film = saved_film(filename_prefix, first_segment, last_segment, overlap_frames)
        return io.NodeOutput(film_to_file(film, vae, audio_vae, format, crf))


class H3LeanSaveVideo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3LeanSaveVideo",
            display_name="H3 Lean Save Video",
            category="h3lean",
            description="Saves a video from H3 Lean Decode Video or Decode Segments in the output folder, "
            "in the format chosen there. It is never encoded again.",
            search_aliases=["save prores", "save h265", "save lossless video"],
            is_output_node=True,
            inputs=[
                io.Video.Input("video", tooltip="Straight from H3 Lean Decode Video or H3 Lean Decode Segments."),
                io.String.Input(
                    "filename_prefix",
                    default="video/H3",
                    tooltip="The start of the file's name, under ComfyUI's output folder. A number is added to it.",
                ),
            ],
            outputs=[io.Video.Output(tooltip="The same video.")],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: Any) -> bool | str:
        from ..checkpoints.saving import require_writable

        return check_prefix(filename_prefix, require_writable)

    @classmethod
    def execute(cls, video: Any, filename_prefix: str) -> io.NodeOutput:
        from ..decoding.saving import save_video

        name, subfolder = save_video(video, filename_prefix, cls.hidden.prompt, cls.hidden.extra_pnginfo)
        return io.NodeOutput(video, ui=ui.PreviewVideo([ui.SavedResult(name, subfolder, io.FolderType.output)]))


def order_prompts() -> None:
    """No link leads from saving a segment to joining it, so ComfyUI would take them in any order."""

    def on_prompt(request: dict[str, Any]) -> dict[str, Any]:
        for node_id, node in request.get("prompt", {}).items():
            if node.get("class_type") == "H3LeanDecodeSegments":
                from ..decoding.segments import wait_for_savers

                wait_for_savers(request["prompt"], node_id)
            if node.get("class_type") in ("H3LeanDecodeSegments", "H3LeanDecodeVideo"):
                node.pop("is_changed", None)  # in a prompt from a video's metadata, it speaks of a file that is gone
        return request

    PromptServer.instance.add_on_prompt_handler(on_prompt)


NODES = [H3LeanLastFrames, H3LeanDecodeSegments, H3LeanSaveVideo]
