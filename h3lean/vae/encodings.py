"""The kinds of video file that a decode can write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UnsupportedError

CRF, WORST_CRF = 23, 51  # x264's default, and its limit


@dataclass(frozen=True)
class Encoding:
    """In FFmpeg's names."""

    suffix: str
    codec: str
    pixels: str
    sound_codec: str
    options: Mapping[str, str] = field(default_factory=dict)
    takes_crf: bool = False
    tag: str | None = None


ENCODINGS = {
    "h264": Encoding(".mp4", "h264", "yuv420p", "aac", takes_crf=True),
    # Apple's players and editors open only the tag hvc1.
    "h265": Encoding(".mp4", "libx265", "yuv420p10le", "aac", {"x265-params": "log-level=error"}, True, "hvc1"),
    "prores": Encoding(".mov", "prores_ks", "yuv422p10le", "pcm_s24le", {"profile": "hq", "vendor": "apl0"}),
    "lossless": Encoding(".mkv", "ffv1", "gbrp16le", "pcm_s24le", {"level": "3", "g": "1"}),
}


def encoding_for(path: Path, name: str | None = None, crf: float = CRF) -> Encoding:
    """The one of that name, or the usual one for the file's ending."""
    if name is not None and name not in ENCODINGS:
        raise UnsupportedError(f"There is no format {name!r}. Choose one of {', '.join(ENCODINGS)}.")
    if not 0 <= crf <= WORST_CRF:
        raise UnsupportedError(f"crf runs from 0 to {WORST_CRF}, and this is {crf:g}.")
    allowed = [ENCODINGS[name]] if name else list(ENCODINGS.values())
    encoding = next((each for each in allowed if each.suffix == path.suffix.lower()), None)
    if encoding is None or path.is_dir():
        endings = " or ".join(dict.fromkeys(each.suffix for each in allowed))
        raise UnsupportedError(f"The output, {path}, must be a file whose name ends in {endings}.")
    return encoding
