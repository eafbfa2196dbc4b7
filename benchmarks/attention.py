"""The attention kernels alone, beside the libraries', on 56 heads.

    python -m benchmarks.attention RESULTS.json

Speed counts every pass that a kernel needs, rounding and routing included. Sparse kernels are
credited with the dense operation count. Errors are against float64, on sampled audio and video rows.
"""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor

from h3lean import Sparse
from h3lean.backends.interface import Attention
from h3lean.backends.select import Platform, exact_attention, int8_attention, sparse_attention
from h3lean.bench.measure import print_table
from h3lean.bench.synthetic import LOUD_CHANNELS, LOUD_GAINS, TEXT_TOKENS
from h3lean.compare import relative_error
from h3lean.geometry import Clip, Layout

HEADS = 56
SUSTAIN_MS = 1800


def inputs(clip: Clip, kind: str) -> Tensor:
    tokens = TEXT_TOKENS + clip.tokens
    qkv = torch.randn(tokens, 3, HEADS, 128, device="cuda")
    if kind == "smooth":  # neighbours in space and time are alike, which is what sparse methods live on
        frames, height, width = clip.video_shape[2:]
        coarse = torch.randn(1, 2 * HEADS * 128, frames // 4, height // 12, width // 12, device="cuda")
        shared, values = torch.nn.functional.interpolate(
            coarse, (frames, height // 2, width // 2), mode="trilinear"
        ).chunk(2, 1)
        video = qkv[-clip.video_tokens :].mul_(0.8)
        for part, field in enumerate((shared, shared, values)):
            video[:, part] += 1.3 * field[0].flatten(1).T.unflatten(1, (HEADS, 128))
    if kind == "outliers":  # as published for block 49
        qkv[:, 1] += torch.randn(HEADS, 128, device="cuda")
        qkv[:, 1, :, LOUD_CHANNELS] *= 0.35 * torch.tensor(LOUD_GAINS, device="cuda")
        qkv[:, 1, ::14, LOUD_CHANNELS] *= 4
        qkv[:, 0, :, LOUD_CHANNELS] *= 3
    return qkv.bfloat16()


def kernels(clip: Clip) -> dict[str, Attention]:
    found, layout = {}, Layout.of_clip(clip, TEXT_TOKENS)
    for name, choice in (("library", "kitchen"), ("h3lean", "auto")):
        platform = Platform(torch.device("cuda", 0), torch.bfloat16, choice)
        found[f"exact, {name}"], found[f"int8, {name}"] = exact_attention(platform), int8_attention(platform)
        found[f"sol, {name}"] = sparse_attention(Sparse(), platform, layout)
    return dict(sorted(found.items()))


def milliseconds(attention: Attention, qkv: Tensor) -> float:
    """Sustained: the card is at its power limit, and a short burst would inherit the previous kernel's clocks."""
    times: list[float] = []
    while sum(times) < SUSTAIN_MS:
        start, stop = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        for _ in range(2):
            attention.run(*qkv.unbind(1))
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.mean(times[len(times) // 3 :]) / 2


def errors(found: dict[str, Attention], clip: Clip, kind: str) -> dict[str, list[float]]:
    qkv = inputs(clip, kind)
    audio = torch.arange(TEXT_TOKENS, TEXT_TOKENS + clip.audio_tokens)
    rows = torch.cat([audio, torch.linspace(audio[-1] + 200, len(qkv) - 1, 1024).long()]).cuda()
    by_head = (each.double().unbind(1) for each in qkv.unbind(2))
    exact = torch.cat([(q[rows] @ k.T * 128**-0.5).softmax(1) @ v for q, k, v in by_head], dim=1).tensor_split(
        [len(audio)]
    )
    results = {name: each.run(*qkv.unbind(1))[rows].tensor_split([len(audio)]) for name, each in found.items()}
    return {
        name: [round(relative_error(*pair), 5) for pair in zip(result, exact, strict=True)]
        for name, result in results.items()
    }


def main(output: Path) -> None:
    torch.manual_seed(0)
    results: dict[str, object] = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    for clip in (Clip(864, 480, 124), Clip(1344, 768, 124)):
        found, qkv = kernels(clip), inputs(clip, "gaussian")
        by_kind = {kind: errors(found, clip, kind) for kind in ("gaussian", "outliers", "smooth")}
        rows, table = {}, [[f"{len(qkv):,} tokens", "ms", "TOPS", *(f"{kind}: audio, video" for kind in by_kind)]]
        for name, attention in found.items():
            time = milliseconds(attention, qkv)
            rate = round(4 * HEADS * 128 * len(qkv) ** 2 / time / 1e9)
            own = {kind: each[name] for kind, each in by_kind.items()}
            rows[name] = {"kernel": attention.name, "ms": round(time, 2), "tops": rate, "audio_video_error": own}
            table.append(
                [name, f"{time:.2f}", str(rate), *(f"{audio:.2%}, {video:.2%}" for audio, video in own.values())]
            )
        print_table(table)
        results[f"{len(qkv)} tokens"] = rows
    output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
