"""From a latent straight to an MP4 in ComfyUI's temporary folder."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest._input_impl import video_types

from ....errors import UnsupportedError
from ....vae.latents import require_latent
from ....vae.mp4 import mp4_file, soundtrack
from ..checkpoints.rescue import rescued
from .vae import decoding, is_streaming, kind_of, make_lean_vae


def decode_to_file(samples: Any, vae: Any, audio_vae: Any, crf: float) -> Path:
    """A batch plays in turn, as after VAE Decode. Without an audio latent or VAE, the file is silent."""
    video, *audio = samples.unbind() if samples.is_nested else [samples]
    require_latent(video, "video")
    path = Path(folder_paths.get_temp_directory()) / f"h3lean_{uuid.uuid4().hex}.mp4"
    with rescued(video, *audio[-1:]):
        vae, audio_vae = _lean(vae, "vae", "video"), audio_vae and _lean(audio_vae, "audio_vae", "audio")
        # A variant that cannot stream has to hold its frames.
        held = None if is_streaming(vae) else vae.decode(video).movedim(-1, 1)
        shape = vae.first_stage_model.decode_output_shape(video.shape) if held is None else held.shape
        frames, height, width = shape[2:]
        sound = soundtrack(audio_vae.decode(audio[-1]).movedim(-1, 1), frames) if audio and audio_vae else None
        # Later releases save tagged BT.709, and 0.33 untagged BT.601.
        with mp4_file(path, width, height, sound, crf, hasattr(video_types, "set_video_color_properties")) as sink:
            if held is None:
                with decoding(vae, video.shape) as decode:
                    for clip in video:
                        decode(clip[None].to(vae.device, vae.vae_dtype), sink)
            else:
                for frame in held.transpose(1, 2).flatten(0, 1):
                    sink.write(sink.prepare(frame).cpu())
    return path


def _lean(vae: Any, name: str, kind: str) -> Any:
    if kind_of(vae) != kind:
        raise UnsupportedError(f"The input {name} needs H3's {kind} VAE, but got its {kind_of(vae)} VAE.")
    return make_lean_vae(vae)
