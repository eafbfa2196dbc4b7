"""A miniature model with enough heads to share, and shards that all run on the one test device."""

import itertools
import random
from dataclasses import replace
from unittest import mock

import torch
from support import DEVICE, TEXT_TOKENS

import h3lean
from h3lean import plan
from h3lean.bench import synthetic
from h3lean.bench.in_diffusers import inputs, load, twin
from h3lean.bench.measure import native_dtype
from h3lean.geometry import Clip
from h3lean.parallel import cards, costs, local, ranks

CLIP = Clip(256, 256, 22)  # with 40 text tokens, 562: four whole tiles and a ragged one


def tensors(weights="int8"):
    widths = replace(synthetic.MINIATURE.widths, heads=10)
    return synthetic.checkpoint(replace(synthetic.MINIATURE, widths=widths, weights=weights), DEVICE)


def int8_model():
    return load(tensors(), native_dtype(DEVICE))


def float_model():
    return load(synthetic.in_float32(tensors("bf16")), torch.float32)


def lean(model, **settings):
    return h3lean.optimize(twin(model), **settings)


def run(model, clip=CLIP, **changes):
    # The same integers as torch's own INT8 product, which takes seconds on some CPUs.
    with torch.no_grad(), mock.patch.object(torch, "_int_mm", lambda a, b: (a.double() @ b.double()).int()):
        return model(**{**inputs(model, clip, TEXT_TOKENS), **changes}, return_dict=False)


def devices(count):
    return [DEVICE] * count


def with_speeds(monkeypatch, *speeds):
    """Cards that seem this fast, or equal, to a planner for which only attention counts, as in a long clip."""

    def seeming(*args, **kwargs):
        card = costs.Capacity(*args, **kwargs)
        return replace(card, speed=next(cycle), link=1e9)

    cycle = itertools.cycle(speeds or [1])
    for module in (cards, ranks):
        monkeypatch.setattr(module, "Capacity", seeming)
    monkeypatch.setattr(plan, "LINEAR_NANOSECONDS", 0)
    monkeypatch.setattr(costs, "QUEUEING", 0)


def with_delays(monkeypatch, seed):
    """Any stream may stall for up to a few milliseconds before any piece of its work."""
    active, chance = local.Stream.active, random.Random(seed)

    def late(stream):
        if chance.random() < 0.3:
            with active(stream):
                torch.cuda._sleep(chance.randrange(6_000_000))
        return active(stream)

    monkeypatch.setattr(local.Stream, "active", late)
