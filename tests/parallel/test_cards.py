"""Choosing cards, and the copies between them."""

import pytest
import torch
from shards import devices, int8_model, lean, run
from support import DEVICE

import h3lean
from h3lean.backends.select import Platform
from h3lean.parallel import cards, local, probe
from h3lean.settings import Settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(each, "cuda:0,cuda:2") for each in ("0,2", " GPU:0, gpu: 2 ", "cuda:0 cuda:2", "[0, 2]", "０，２", [0, 2])],
        *[(each, "cuda:2") for each in ("cuda:2", "2,", [2], [torch.device("cuda", 2)])],
        *[(each, "3") for each in (3, " 3 ")],
        (" Auto", "auto"),
        (1, "disabled"),
    ],
)
def test_devices_as_people_type_them(typed, meant):
    assert Settings(devices=typed).devices == Settings(devices=meant).devices == meant


@pytest.mark.parametrize("typed", ["", "0", "64", "-2", "2.5", "all", "cuda", "0," * 9, None, True])
def test_devices_that_mean_nothing_are_refused(typed):
    with pytest.raises(h3lean.UnsupportedError, match="devices must be"):
        Settings(devices=typed)


def test_an_explicit_choice_that_cannot_be_met_names_each_card():
    with pytest.raises(h3lean.UnsupportedError, match=rf"{DEVICE} has the model; .* usable; cuda:63 does not exist"):
        cards.select(f"{DEVICE},{DEVICE},cuda:63", DEVICE)
    with pytest.raises(h3lean.UnsupportedError, match=rf"needs 2 cards.*{DEVICE} is too old"):
        cards.select(f"{DEVICE},{DEVICE}", DEVICE, lambda _: "is too old")


def test_auto_leaves_out_a_card_that_fails_and_says_why(monkeypatch):
    def full(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB")

    monkeypatch.setattr(cards, "visible", lambda: devices(2))
    assert cards.select("auto", DEVICE, full) == ([DEVICE], [f"{DEVICE} failed: CUDA out of memory"])
    with pytest.raises(h3lean.UnsupportedError, match="devices=3 needs 3 cards, but only 2"):
        cards.select("3", DEVICE)


def test_auto_honours_min_sequence_length(monkeypatch):
    monkeypatch.setattr(cards, "visible", lambda: devices(2))
    for length, reason in ((563, "below min_sequence_length"), (562, "is left out")):
        monkeypatch.setattr("h3lean.parallel.costs.QUEUEING", 1e12)
        optimized = lean(int8_model(), devices="auto", min_sequence_length=length)
        run(optimized)
        assert reason in optimized.h3lean.report


def test_a_peer_copy_that_drops_its_bytes_is_noticed(monkeypatch):
    is_direct = probe.is_direct.__wrapped__
    assert is_direct(DEVICE, DEVICE)
    monkeypatch.setattr(local.Card, "copy_directly", lambda *_: None)
    assert not is_direct(DEVICE, DEVICE)
    monkeypatch.setattr(local.Card, "copy_through_host", lambda *_: None)
    with pytest.raises(h3lean.UnsupportedError, match="arrive damaged"):
        is_direct(DEVICE, DEVICE)


@pytest.mark.gpu
def test_a_card_without_the_same_kernels_is_refused():
    cpu = torch.device("cpu")
    assert "set kernels=no_triton" in Platform(DEVICE, torch.float32).why_not_alike(cpu)
    assert Platform(DEVICE, torch.float32, "no_triton").why_not_alike(cpu) is None
    assert Platform(DEVICE, torch.bfloat16).why_not_alike(DEVICE) is None
