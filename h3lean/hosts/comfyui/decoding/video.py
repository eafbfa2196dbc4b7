"""From latents straight to a video file in ComfyUI's temporary folder, or to their last frames."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest._input_impl import video_types
from torch import Tensor

from ....errors import UnsupportedError
from ....geometry import FPS, Clip
from ....vae.encodings import ENCODINGS
from ....vae.film import Decoders, Film, Segment
from ....vae.frames import Sink, TensorSink
from ....vae.latents import require_latent, windows_from
from ....vae.sound import SAMPLE_RATE, sound_between
from ..checkpoints.latents import streams
from ..checkpoints.rescue import rescued
from ..display import show_on_running_node
from .latent_windows import has_windows
from .system_memory import require_system_memory
from .temporary import DecodedVideo, new_name
from .vae import decoding, is_streaming, kind_of, make_lean_vae


def decode_to_file(samples: dict[str, Any], vae: Any, audio_vae: Any, format: str, crf: float) -> DecodedVideo:
    """A batch plays in turn, as after VAE Decode. Without an audio latent or VAE, the file is silent."""
    video, audio = streams(samples["samples"])
    require_latent(video, "video")
    with rescued(video, audio):
        film = Film([Segment.checked("The video", lambda: (video, audio if audio_vae else None))])
        return film_to_file(film, vae, audio_vae, format, crf)


def film_to_file(film: Film, vae: Any, audio_vae: Any, format: str, crf: float) -> DecodedVideo:
    name = new_name(ENCODINGS[format].suffix)
    # As Save Video encodes H.264: BT.709 in later releases, and BT.601 in 0.33.
    srgb = format != "h264" or hasattr(video_types, "set_video_color_properties")
    warnings = film.write(Path(name), _decoders(vae, audio_vae), format, crf, srgb)
    joined = f" from {len(film.segments)} segments" if film.segments[1:] else ""
    show_on_running_node("\n".join([f"{film.frames} frames{joined}, {film.frames / FPS:.1f} s.", *warnings]))
    return DecodedVideo(name)


def last_frames(samples: dict[str, Any], vae: Any, audio_vae: Any, frames: int) -> tuple[Tensor, dict[str, Any] | None]:
    """As IMAGE and AUDIO. A batch plays in turn, so they are its last clip's."""
    video, audio = streams(samples["samples"])
    require_latent(video, "video")
    with rescued(video, audio):
        clip, decoders, sound = Clip.of_latent(*video.shape[2:]), _decoders(vae, audio_vae), None
        if frames > clip.frames:
            raise UnsupportedError(f"frames is {frames}, but the clip has only {clip.frames}.")
        if audio is not None and decoders.sound:
            require_latent(audio, "audio")
            waveform = sound_between(decoders.sound, audio[-1:], clip.frames - frames, clip.frames)
            sound = {"waveform": waveform.to(audio_vae.output_device), "sample_rate": SAMPLE_RATE}
        shape = 1, 3, frames, clip.height, clip.width
        require_system_memory(shape, vae.vae_output_dtype())
        images = torch.empty(shape[1:], dtype=vae.vae_output_dtype(), device=vae.output_device)
        decoders.picture(video[-1:], clip.frames - frames, TensorSink(images))
    return images.movedim(0, -1), sound


def _decoders(vae: Any, audio_vae: Any) -> Decoders:
    picture = functools.partial(_picture, _lean(vae, "vae", "video"))
    return Decoders(picture, audio_vae and functools.partial(_sound, _lean(audio_vae, "audio_vae", "audio")))


def _picture(vae: Any, video: Tensor, first_frame: int, sink: Sink) -> None:
    if not is_streaming(vae):  # such a variant has to hold its frames
        for frame in vae.decode(video)[0, first_frame:]:
            sink.write(sink.prepare(frame.movedim(-1, 0)).cpu())
        return
    # The whole clip's shape sets the tiles in a batch, and so the rounding.
    with decoding(vae, video.shape) as decode:
        if has_windows(vae.first_stage_model):
            video, first_frame = windows_from(video, first_frame)
        decode(video, sink, first_frame)


def _sound(vae: Any, audio: Tensor) -> Tensor:
    with decoding(vae, audio.shape) as decode:
        return decode(audio)


def _lean(vae: Any, name: str, kind: str) -> Any:
    if kind_of(vae) != kind:
        raise UnsupportedError(f"The input {name} needs H3's {kind} VAE, but got its {kind_of(vae)} VAE.")
    return make_lean_vae(vae)
