"""Real kills, full disks, rival writers and hostile files."""

import multiprocessing
import os
import random
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import h3lean
from h3lean.store import container

if sys.platform != "linux":
    pytest.skip("uses Linux's resource limits", allow_module_level=True)

import hazards

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "safetensors.torch"])


@contextmanager
def writing(path, first):
    started = PROCESSES.Event()
    process = PROCESSES.Process(target=hazards.save_for_ever, args=(path, first, started))
    process.start()
    try:
        assert started.wait(120)
        yield
        assert process.is_alive()
    finally:
        process.kill()
        process.join()


def run_apart(target, *args):
    process = PROCESSES.Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0


def whole_value(path):
    latent = h3lean.load_latent(path)
    [value] = {float(extreme) for stream in (latent.video, latent.audio) for extreme in stream.aminmax()}
    return value


def test_a_kill_leaves_a_whole_file_and_its_litter_is_swept(tmp_path):
    path, chance = tmp_path / "latent", random.Random(0)
    for attempt in range(25):
        with writing(path, 1000 * attempt):
            time.sleep(chance.uniform(0, 0.03))
        assert whole_value(path) >= 1000 * attempt
    litter = [each for each in tmp_path.iterdir() if each != path]
    assert litter  # so some kills came in the middle of a write
    for each in litter:
        os.utime(each, (0, 0))
    hazards.save_constant(path, 0)
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_and_a_reader_at_once(tmp_path):
    path, writers = tmp_path / "latent", []
    with writing(path, 0), writing(path, 1_000_000):
        while len(writers) < 200 or len(set(writers)) < 2:
            writers.append(whole_value(path) // 1_000_000)
    assert set(writers) == {0, 1}


@pytest.mark.parametrize("checked", [True, False])
def test_a_file_replaced_between_header_and_data_within_one_clock_tick(tmp_path, monkeypatch, checked):
    path, new = tmp_path / "latent", tmp_path / "new"
    for value, target in enumerate((path, new)):
        tensors = {"first": torch.full([4], value), "second": torch.full([4], value)}
        container.write(target, tensors, {}) if checked else save_file(tensors, target)

    @contextmanager
    def torn(*arguments):
        with safe_open(*arguments) as old:
            if new.exists():
                new.replace(path)
            with safe_open(*arguments) as now:
                yield SimpleNamespace(
                    keys=old.keys,
                    metadata=old.metadata,
                    get_tensor=lambda name: (old if name == "first" else now).get_tensor(name),
                )

    monkeypatch.setattr(container, "stamp", lambda _: (0, 0, 0))
    monkeypatch.setattr(container, "safe_open", torn)
    assert [int(tensor[0]) for tensor in container.read(path).tensors.values()] == [1, 1]


@pytest.mark.parametrize("room", [0, 100, 1_000_000])
def test_a_full_disk_keeps_the_old_file(tmp_path, room):
    hazards.save_constant(tmp_path / "latent", 1)
    run_apart(hazards.save_on_a_full_disk, tmp_path / "latent", room)
    assert whole_value(tmp_path / "latent") == 1
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("sample", ["version1.h3latent", "myang.h3pass1"])
def test_the_reader_survives_fuzzing_under_caps(tmp_path, sample):
    run_apart(hazards.fuzz, Path(__file__).parent / "data" / sample, tmp_path / "mutant", 3000)
