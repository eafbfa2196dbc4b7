"""Stands in for the vision tower. Pictures go through it together, so that each weight is made ready once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....backends.select import Platform
from ....text.blocks import add_attention_, add_mlp_
from ...modules import replaced
from . import layers

Picture = dict[str, Any]  # as it stands among the host's tokens; also two frames of a video
Seen = tuple[Tensor, dict[str, Any]]  # its tokens, with its grid and the features that join the first language layers

# The host shrinks a larger picture.
TOKEN_AREA, MOST_TOKENS = 32 * 32, 12544

# A batch's tokens. It never depends on free memory, because products round differently at different sizes.
BATCH_TOKENS = 4096


class Patches(NamedTuple):
    x: Tensor
    angles: Tensor
    grid: Tensor
    frames: list[int]  # the patches in each; a frame attends to itself


def pictures_among(tokens: Mapping[str, Any]) -> list[Picture]:
    entries = (token for prompt in tokens["qwen3vl_32b"] for token, *_ in prompt)
    return [each for each in entries if isinstance(each, dict) and each["type"] == "image"]


def token_count(picture: Picture) -> int:
    return min(picture["data"].shape[1:3].numel() // TOKEN_AREA, MOST_TOKENS)


class Tower:
    """For one encode. The host asks for the pictures one by one, in their order."""

    def __init__(self, qwen: Any, platform: Platform, pictures: list[Picture]) -> None:
        self._vision, self._platform, self._hosts = qwen.visual, platform, qwen.preprocess_embed
        self._waiting, self._seen = list(pictures), dict[int, Seen]()

    def preprocess_embed(self, embed: Picture, device: torch.device) -> Seen:
        if embed["type"] != "image":
            return self._hosts(embed, device)
        if id(embed) not in self._seen:
            batch = list(self._batch_from(embed))
            self._seen.update(zip(map(id, batch), self._see(list(map(self._patches, batch))), strict=True))
        return self._seen.pop(id(embed))

    def _batch_from(self, first: Picture) -> Iterator[Picture]:
        self._waiting = [each for each in self._waiting if each is not first]
        tokens = token_count(first)
        yield first
        while self._waiting and (tokens := tokens + token_count(self._waiting[0])) <= BATCH_TOKENS:
            yield self._waiting.pop(0)

    def _patches(self, picture: Picture) -> Patches:
        """The host resizes the picture and cuts it up, on the card."""
        vision, device = self._vision, self._platform.device
        with replaced(vision, "forward", lambda patches, _grid: (vision.patch_embed(patches), None)):
            x, extra = self._hosts({**picture, "data": picture["data"].to(device)}, device)
        grid = extra["grid"].cpu()
        sizes = [(height, width) for count, height, width in grid.tolist() for _ in range(count)]
        frames = [height * width for height, width in sizes]
        for frame, size in zip(x.split(frames), sizes, strict=True):
            _add_places_(frame, vision, size)
        return Patches(x, vision.rot_pos_emb(grid).to(device), grid, frames)

    def _see(self, pictures: list[Patches]) -> list[Seen]:
        vision, platform = self._vision, self._platform
        x, angles = torch.cat([each.x for each in pictures]), torch.cat([each.angles for each in pictures])[:, None]
        ends = list(itertools.accumulate(size for each in pictures for size in each.frames))
        frames, cos, sin = list(map(slice, [0, *ends], ends)), angles.cos(), angles.sin()
        counts, grids = (
            [len(each.x) // vision.spatial_merge_size**2 for each in pictures],
            [each.grid for each in pictures],
        )
        pictures.clear()

        def merged(module: Any, dtype: torch.dtype) -> Any:
            rows, mlp = x.view(-1, module.merge_dim), layers.merger(module, platform)
            tokens = rows.new_zeros(len(rows), mlp.contract.outputs)
            add_mlp_(tokens, rows, mlp, platform.dtype)
            return tokens.to(dtype).split(counts)

        mergers, features = dict(zip(vision.deepstack_visual_indexes, vision.deepstack_merger_list, strict=True)), []
        for index, block in enumerate(vision.blocks):
            attention, mlp = layers.vision_block(block, platform)
            add_attention_(x, attention, cos, sin, platform.dtype, frames)
            add_mlp_(x, x, mlp, platform.dtype)
            if index in mergers:
                features.append(merged(mergers[index], platform.dtype))
        return [
            (tokens, {"grid": grid, "deepstack": own})
            for tokens, grid, *own in zip(merged(vision.merger, x.dtype), grids, *features, strict=True)
        ]


def _add_places_(x: Tensor, vision: Any, size: tuple[int, int]) -> None:
    """The learned grid, stretched over a picture. The host does this in bf16, and on the CPU if weights stream."""
    side, merge = vision.num_grid_per_side, vision.spatial_merge_size
    table = vision.pos_embed(torch.arange(side * side, device=x.device).view(1, side, side), out_dtype=x.dtype)
    places = functional.interpolate(table.movedim(3, 1), size, mode="bilinear", align_corners=True)[0].movedim(0, 2)
    squares = places.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2)  # the patches' order
    x.view(squares.shape).add_(squares)
