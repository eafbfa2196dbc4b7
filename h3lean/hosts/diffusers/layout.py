"""The segments of a sequence, which diffusers describes by indices alone."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ...geometry import Layout

KINDS = "ref_img", "text", "ref_audio"


def layout_of(text_indices: Tensor, audio_indices: Tensor, timestep_indices: Tensor, position_ids: Tensor) -> Layout:
    """The last run of pictures is the video. The last run of sound is the audio, less the references before it."""
    kinds = torch.zeros(len(position_ids), dtype=torch.long)
    kinds[text_indices.cpu()], kinds[audio_indices.cpu()] = 1, 2
    # References keep a timestep of their own.
    labels = kinds + len(KINDS) * timestep_indices.cpu() * (kinds == 2)
    values, lengths = labels.unique_consecutive(return_counts=True)
    names = [KINDS[value % len(KINDS)] for value in values.tolist()]
    for reference, target in (("ref_img", "video"), ("ref_audio", "audio")):
        if reference in names:
            names[-1 - names[::-1].index(reference)] = target
    edges = itertools.pairwise([0, *lengths.cumsum(0).tolist()])
    segments = tuple((start, stop, name) for (start, stop), name in zip(edges, names, strict=True))
    frames, rows, columns = (len(axis.unique()) for axis in position_ids[segments[-1][0] :].T)
    return Layout(segments, (frames, rows, columns))
