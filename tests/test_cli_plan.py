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

from h3lean.cli import quantities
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


@given(st.integers(2 * GIB, 32 * GIB), st.integers(8, 64), st.sampled_from(["rtx", "hopper"]))
def test_the_longest_clip_fits_and_the_next_does_not(vram, side, card):
    setup, size = replace(H100, vram=vram, card=card), (32 * side, 768)
    frames = setup.longest(size, setup.least_bytes)
    assert not frames or setup.plan(Clip(*size, frames))
    assert frames == LENGTHS[-1] or not setup.plan(Clip(*size, frames + 17 if frames else 5))


@pytest.mark.parametrize(
    ("option", "texts", "value"),
    [
        ("size", ["1344x768", " 1344 X 768 ", "1344×768", "1344*768", "１３４４ｘ７６８", "1344, 768"], (1344, 768)),
        ("size", ["1344 by 768", "1344x768px", "1344 768", "1350x760"], (1344, 768)),
        ("size", ["720p", "720P", "1280x720"], (1280, 736)),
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


@given(st.text("0123456789.,x pkgmbs²٣-", max_size=8))
def test_any_text_gives_a_value_or_a_message(text):
    for parse in (quantities.size, quantities.seconds, quantities.memory):
        with suppress(ArgumentTypeError):
            assert parse(text)


def test_it_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from h3lean.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "plan", "--vram", "16"]
    assert "15,655 tokens" in subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout
