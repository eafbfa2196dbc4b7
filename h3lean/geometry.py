"""Frames, latents and tokens of an H3 clip, and the sizes of the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

Number = TypeVar("Number", int, float)

FPS = 24
AUDIO_LATENTS_PER_SECOND = 40
PIXELS_PER_LATENT = 16
PIXELS_PER_TOKEN = 32
VIDEO_CHANNELS = 24
AUDIO_CHANNELS = 32
VAE_WIDTH, VAE_FFN, VAE_HEAD_DIM, VAE_ROPE_PAIRS = 2048, 8192, 64, 24
VAE_ENCODER_WIDTHS = 128, 256, 256, 512, 512, 1024

# Clips have 17k + 5 frames, which the VAE turns into 5k + 2 latent frames.
FIRST_FRAMES, FRAME_STEP = 5, 17
FIRST_LATENTS, LATENT_STEP = 2, 5
WINDOW_LATENTS = FIRST_LATENTS + LATENT_STEP  # what the VAE decodes at a time

# ConvRot rotates runs of this many input channels: exactly two heads.
ROTATION = 256

# Kernels work on whole tiles of this many tokens.
TILE = 128
DENSE_QUERY_TILE = 192  # of Hopper's dense attention

# Sparse attention keeps or skips keys in blocks, which for VSA are cubes of the video.
KEY_BLOCK, CUBE_SIDE = 64, 4

# The kinds of segment whose attention may be sparse: keyframes, pictures of references, and the video.
PICTURES = ("cond", "ref_img", "video")


@dataclass(frozen=True)
class Widths:
    """The defaults are those of the released model."""

    hidden: int = 5376
    heads: int = 56
    head_dim: int = 128
    ffn: int = 14336
    rotary: int = 96  # the channels of a head that RoPE turns

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class Clip:
    width: int
    height: int
    frames: int

    @classmethod
    def of_latent(cls, frames: int, height: int, width: int) -> Clip:
        # A latent holds four frames, but the first of every five holds one.
        return cls(
            width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT, 4 * frames - 3 * ceil_div(frames, LATENT_STEP)
        )

    @property
    def _steps(self) -> int:
        return max(0, ceil_div(self.frames - FIRST_FRAMES, FRAME_STEP))

    @property
    def video_shape(self) -> tuple[int, int, int, int, int]:
        frames = FIRST_LATENTS + self._steps * LATENT_STEP
        return 1, VIDEO_CHANNELS, frames, self.height // PIXELS_PER_LATENT, self.width // PIXELS_PER_LATENT

    @property
    def audio_shape(self) -> tuple[int, int, int, int]:
        frames = FIRST_FRAMES + self._steps * FRAME_STEP
        return 1, AUDIO_CHANNELS, 2, round(frames * AUDIO_LATENTS_PER_SECOND / FPS)

    @property
    def video_tokens(self) -> int:
        per_frame = ceil_div(self.height, PIXELS_PER_TOKEN) * ceil_div(self.width, PIXELS_PER_TOKEN)
        return self.video_shape[2] * per_frame

    @property
    def audio_tokens(self) -> int:
        return 2 * self.audio_shape[3]

    @property
    def tokens(self) -> int:
        return self.video_tokens + self.audio_tokens

    def shortened_by(self, tokens: int) -> Clip | None:
        """The longest clip of this size that has at least `tokens` fewer."""
        lengths = (FIRST_FRAMES + steps * FRAME_STEP for steps in range(self._steps, -1, -1))
        clips = (Clip(self.width, self.height, frames) for frames in lengths)
        return next((clip for clip in clips if clip.tokens <= self.tokens - tokens), None)

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.frames}"


@dataclass(frozen=True)
class Layout:
    """The packed sequence: text, references, the audio and the video, each as `(start, stop, kind)`."""

    segments: tuple[tuple[int, int, str], ...]
    grid: tuple[int, int, int] = (0, 0, 0)  # the video's frames, rows and columns of tokens

    @classmethod
    def of_clip(cls, clip: Clip, text_tokens: int) -> Layout:
        audio, video = text_tokens, text_tokens + clip.audio_tokens
        segments = (0, audio, "text"), (audio, video, "audio"), (video, video + clip.video_tokens, "video")
        sides = ceil_div(clip.height, PIXELS_PER_TOKEN), ceil_div(clip.width, PIXELS_PER_TOKEN)
        return cls(segments, (clip.video_shape[2], *sides))

    @property
    def tokens(self) -> int:
        return self.segments[-1][1]

    @property
    def protected(self) -> list[tuple[int, int]]:
        return [(start, stop) for start, stop, kind in self.segments if kind not in PICTURES]

    @property
    def ends_with_its_grid(self) -> bool:
        start, stop, kind = self.segments[-1]
        return kind == "video" and stop - start == math.prod(self.grid)

    @property
    def tiles(self) -> tuple[int, int]:
        """VSA's: those before the video, and the video's cubes."""
        prefix = sum(ceil_div(stop - start, KEY_BLOCK) for start, stop, _ in self.segments[:-1])
        return prefix, math.prod(ceil_div(side, CUBE_SIDE) for side in self.grid)

    def spans(self, *kinds: str) -> list[slice]:
        return [slice(start, stop) for start, stop, kind in self.segments if kind in kinds]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded_rank(rank: int) -> int:
    """Our INT8 product gives its results in pairs of tiles."""
    return ceil_div(rank, 2 * TILE) * 2 * TILE


def consecutive(numbers: Iterable[Number]) -> list[list[Number]]:
    """Rising numbers, in runs with no gap."""
    groups = itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0])
    return [[number for _, number in group] for _, group in groups]


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def token_chunks(tokens: int, chunk: int) -> list[slice]:
    """Cut a sequence into chunks of fewer than `chunk + TILE` tokens.

    A remainder below one tile joins the last chunk: libraries switch to other
    kernels, which round differently, for a handful of rows.
    """
    chunks = spans(tokens, chunk)
    if len(chunks) > 1 and tokens - chunks[-1].start < TILE:
        chunks[-2:] = [slice(chunks[-2].start, tokens)]
    return chunks
