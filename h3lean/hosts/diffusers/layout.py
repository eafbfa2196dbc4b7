"""The segments of a sequence, which diffusers describes by indices and positions alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ...geometry import AUDIO_LATENTS_PER_SECOND, FIRST_LATENTS, FPS, LATENT_STEP, Layout

KINDS = "ref_audio", "text", "ref_img"

# The frames from one latent to the next in a clip: between its first two, and within each later group of five.
FIRST_STRIDES, LATER_STRIDES = [1], [4, 4, 4, 4, 1]


def layout_of(text_indices: Tensor, picture_indices: Tensor, position_ids: Tensor) -> Layout:
    """Each reference is a segment, because VSA tiles each by itself. The last pictures and sound are the clip's."""
    positions, kinds = position_ids.cpu(), torch.zeros(len(position_ids), dtype=torch.long)
    kinds[text_indices.cpu()], kinds[picture_indices.cpu()] = 1, 2
    values, lengths = kinds.unique_consecutive(return_counts=True)
    runs = list(zip((KINDS[value] for value in values), positions[:, 0].split(lengths.tolist()), strict=True))
    parts: list[tuple[str, int]] = []
    for index, (kind, times) in enumerate(runs):
        is_video = index == len(runs) - 1 and runs[index - 1][0] == "ref_audio"
        whole = kind == "text" or is_video
        parts += [(kind, n) for n in ([len(times)] if whole else (_pictures if kind == "ref_img" else _sounds)(times))]
    names = [kind for kind, _ in parts]
    for reference, target in (("ref_img", "video"), ("ref_audio", "audio")):
        if reference in names:
            names[-1 - names[::-1].index(reference)] = target
    edges = itertools.pairwise(itertools.accumulate((length for _, length in parts), initial=0))
    segments = tuple((start, stop, name) for (start, stop), name in zip(edges, names, strict=True))
    frames, rows, columns = (len(axis.unique()) for axis in positions[segments[-1][0] :].T)
    return Layout(segments, (frames, rows, columns))


def _sounds(times: Tensor) -> Iterator[int]:
    """The lengths of adjacent sounds. Time starts over in the middle of each, for the right channel."""
    start = 0
    for middle in (times.diff() <= 0).nonzero().flatten().tolist():
        if start <= middle and 2 * (middle + 1) - start <= len(times):
            yield (length := 2 * (middle + 1 - start))
            start += length
    if start < len(times):
        yield len(times) - start


def _pictures(times: Tensor) -> Iterator[int]:
    """The lengths of adjacent stills and clips. Time counts audio latents, and a still takes one."""
    instants, sizes = times.unique_consecutive(return_counts=True)
    strides = (instants.diff() * FPS / AUDIO_LATENTS_PER_SECOND).round(decimals=1).tolist()
    first = 0
    while first < len(sizes):
        count = FIRST_LATENTS if strides[first : first + 1] == FIRST_STRIDES else 1
        while count > 1 and strides[first + count - 1 :][:LATENT_STEP] == LATER_STRIDES:
            count += LATENT_STEP
        yield int(sizes[first : first + count].sum())
        first += count
