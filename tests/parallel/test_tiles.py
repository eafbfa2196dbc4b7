"""The VAE's tiles on several shards, in diffusers."""

from dataclasses import replace

import pytest
import torch
from shards import devices, with_delays
from support import DEVICE, error, randn

import h3lean
from h3lean.bench import synthetic_vae
from h3lean.hosts.diffusers.vae_files import load_video_vae
from h3lean.parallel import cards
from h3lean.vae import shards
from h3lean.vae.block import BlockRunner

LATENT = (1, 24, 12, 2, 42)  # two windows of four tiles


def decode(weights="fp16", dtype=torch.float32, **settings):
    tensors = synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights))
    vae = h3lean.optimize(load_video_vae(tensors, DEVICE, dtype), **settings)
    with torch.no_grad():
        return vae.decode(randn(*LATENT)).sample, vae.h3lean.report


@pytest.fixture(scope="module")
def expected():
    return decode()[0]


def watch(monkeypatch, failing_call=0):
    """List each block's calls, as its runner and its number of tiles."""
    calls, call = [], BlockRunner.__call__

    def watched(runner, tiles, matrices):
        calls.append((runner, len(tiles)))
        if len(calls) == failing_call:
            raise torch.OutOfMemoryError
        return call(runner, tiles, matrices)

    monkeypatch.setattr(BlockRunner, "__call__", watched)
    return calls


@pytest.mark.parametrize(("count", "tiles"), [(2, [2, 2]), (3, [2, 1, 1]), (5, [1, 1, 1, 1])])
def test_tiles_are_dealt_out_and_the_blocks_copied_once(expected, monkeypatch, count, tiles):
    calls = watch(monkeypatch)
    assert error(decode(devices=devices(count))[0], expected) < 1e-5
    assert [size for _, size in calls] == tiles * 2 * 2
    assert len({runner for runner, _ in calls}) == len(tiles) * 2


def test_after_a_card_runs_out_of_memory_the_first_goes_on_alone(expected, monkeypatch):
    calls = watch(monkeypatch, failing_call=4)
    assert error(decode(devices=devices(2))[0], expected) < 1e-5
    assert [size for _, size in calls] == [2] * 4 + [4] * 4


def test_a_card_without_room_is_left_out(monkeypatch, caplog):
    monkeypatch.setattr(cards, "free_bytes", lambda _: 2**20)
    assert ", on " not in decode(devices=devices(2))[1]
    assert "GiB free" in caplog.text


@pytest.mark.parametrize(("link", "used"), [(1e-9, False), (1e9, True)])
def test_auto_weighs_the_copy_of_the_weights(monkeypatch, link, used):
    monkeypatch.setattr(cards, "visible", lambda: devices(2))
    monkeypatch.setattr(shards, "link_between", lambda *_: link)
    assert (", on " in decode(devices="auto")[1]) == used


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "kernels"), [("int8", "auto"), ("int8", "kitchen"), ("fp16", "auto")])
def test_delays_change_no_bit(monkeypatch, weights, kernels):
    expected, report = decode(weights, torch.float16, kernels=kernels)
    with_delays(monkeypatch, 0)
    actual, _ = decode(weights, torch.float16, kernels=kernels, devices=devices(3))
    assert error(actual, expected) <= (0 if weights == "int8" or "Hopper kernels" in report else 1e-3)


@pytest.mark.gpu
def test_the_cpu_as_a_second_device(expected, monkeypatch):
    monkeypatch.setattr(shards, "measure", lambda _: (1, 1))
    actual, report = decode(kernels="no_triton", devices=[DEVICE, "cpu"])
    assert error(actual, expected) < 1e-3
    assert report.endswith("and cpu")
