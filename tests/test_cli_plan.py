import re
import subprocess
import sys
from argparse import ArgumentTypeError
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3lean.cli import cards, quantities, weights
from h3lean.cli.main import main, parser
from h3lean.cli.plan import LENGTHS, Setup
from h3lean.geometry import Clip
from h3lean.units import GIB

REPOSITORY = Path(__file__).parents[1]
H100 = Setup(80 * GIB, "hopper", "int8", "exact", "auto", lora=False, extra_tokens=256)


def plan(capsys, *arguments):
    assert main(["plan", *arguments]) == 0
    return capsys.readouterr().out


def test_1080p_for_15_seconds_fits_16_gb_where_stock_does_not(capsys):
    output = plan(capsys, "--size", "1080p", "--seconds", "15", "--vram", "16")
    assert output.startswith("1920x1088, 362 frames (15.1 s): 219,742 tokens")
    assert re.search(r"Fits +yes +no.*Plan: \d+ x \d+ heads", output, re.S)


def test_a_card_too_small_for_anything(capsys):
    assert re.search("Longest clip +none +none", plan(capsys, "--vram", "2"))


@given(st.integers(2 * GIB, 32 * GIB), st.integers(8, 64), st.sampled_from(list(cards.KINDS)))
def test_the_longest_clip_fits_and_the_next_does_not(vram, side, card):
    setup, size = replace(H100, vram=vram, card=card), (32 * side, 768)
    frames = setup.longest(size, setup.least_bytes, setup.halving_bytes)
    assert not frames or setup.plan(Clip(*size, frames))
    assert frames == LENGTHS[-1] or not setup.plan(Clip(*size, frames + 17 if frames else 5))


@pytest.mark.parametrize(
    ("option", "texts", "value"),
    [
        ("size", ["1344x768", " 1344 X 768 ", "1344×768", "1344*768", "１３４４ｘ７６８", "1344, 768"], (1344, 768)),
        ("size", ["1344 by 768", "1344x768px", "1344 768", "1350x760"], (1344, 768)),
        ("size", ["720p", "720P", "1280x720"], (1280, 736)),
        ("size", ["768p", "0.98mp"], (1344, 768)),
        ("size", ["0.4mp", "0,4 MP", "0.4 megapixels 16:9", "480p"], (864, 480)),
        ("size", ["0.4mp 1:1"], (640, 640)),
        ("size", ["768p 9:16"], (768, 1344)),
        ("seconds", ["1.5m", "1:30", "1m30s", "1 min 30", "1分30秒", "90"], 2160),
        ("density", ["0.1", "10%", "10 %"], 0.1),
        ("weights", ["fp8", "FP8_e4m3fn", "float8", "h3_pruned_fp8_scaled.safetensors"], "fp8"),
        ("weights", ["INT8", r"C:\bf16\minimax_h3_fl2va_pruned_int8_convrot.safetensors"], "int8"),
        ("weights", ["gguf", "Q4_K_M", "h3-Q4_0.gguf"], "gguf-q4"),
        ("seconds", ["7.5", "7,5", "7.5s", "7.5 seconds", "７.５秒"], 180),
        ("vram", ["16", "16GB", "16 GiB", "16g", "16384MB", "16,384 MiB", "16.0"], 16 * GIB),
        ("extra-tokens", ["40000", "40,000", "40k"], 40_000),
    ],
)
def test_amounts_as_people_type_them(option, texts, value):
    name = {"seconds": "frames", "extra-tokens": "extra_tokens"}.get(option, option)
    for text in texts:
        assert getattr(parser().parse_args(["plan", "--vram", "8", f"--{option}", text]), name) == value, text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size 1344", "such as 1344x768"),
        ("--size 16x9", "sides of 32 to 16384"),
        ("--seconds 0", "1 to 3600 frames"),
        ("--seconds 1000", "150 seconds"),
        ("--seconds nan", "such as 15"),
        ("--card voodoo", "such as 3060"),
        ("--weights fp6", "none of the formats"),
        ("--density 10", "such as 0.1 or 10%"),
        ("--vram 16384", "add MB"),
        ("--vram 16TB", "such as 16"),
        ("--extra-tokens 999999999", "more than 1,000,000"),
        ("--seconds 5.5 --frames 100", "not allowed with"),
    ],
)
def test_a_bad_amount_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--vram", "8", *arguments.split()])
    assert message in capsys.readouterr().err


@given(st.text("0123456789.,:x pkgmbs²٣-", max_size=8))
def test_any_text_gives_a_value_or_a_message(text):
    for parse in (quantities.size, quantities.seconds, quantities.memory):
        with suppress(ArgumentTypeError):
            assert parse(text)


def test_it_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from h3lean.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "plan", "--vram", "16"]
    assert "15,655 tokens" in subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("texts", "kind", "gib"),
    [
        (["3060", "RTX3060", "NVIDIA GeForce RTX 3060", "3060 12G", "rtx-3060", "306012gb"], "rtx30", 12),
        (["4060 Ti 16GB", "RTX4060ti-16g", "4070 Ti SUPER"], "rtx", 16),
        (["NVIDIA GeForce RTX 4070 Laptop GPU", "4070 mobile", "RTX 40 series 8GB"], "rtx", 8),
        (["2080ti", "rtx20 11gb"], "rtx20", 11),
        (["h100", "NVIDIA H100 80GB HBM3", "H100 PCIe"], "hopper", 80),
    ],
)
def test_cards_by_their_usual_names(texts, kind, gib):
    assert {cards.named(text)[1:3] for text in texts} == {(kind, gib * GIB)}


def test_every_format_is_taken_by_its_own_name():
    assert list(map(weights.named, weights.FORMATS)) == list(weights.FORMATS)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
def test_the_local_card_is_the_default(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["plan"]) == 1
    assert "No NVIDIA card was found" in capsys.readouterr().err
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 2060, 7.5, 6144, 581.15'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert plan(capsys, "--attention", "auto") == plan(capsys, "--card", "NVIDIA GeForce RTX 2060")


def test_sparse_attention_and_the_step_cache_are_counted(capsys):
    def least(*options):
        output = plan(capsys, "--card", "3060", "--size", "768p", "--seconds", "15", *options)
        return float(re.search(r"At the least +([\d.]+)", output)[1])

    assert least() < least("--step-cache") < least("--step-cache", "--sparse", "vsa", "--density", "10%")
