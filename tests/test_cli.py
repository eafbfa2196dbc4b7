import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import frames_of

from h3lean.bench.modes import chosen
from h3lean.cli.main import main, parser
from h3lean.geometry import Clip


def test_demo_shows_less_memory_and_the_same_result(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    assert len(frames_of(tmp_path / "h3lean-demo.mp4")) == (124 if torch.cuda.is_available() else 107)
    output = capsys.readouterr().out
    stock, lean = map(int, re.findall(r"(\d+) MiB", output))
    assert lean < stock / 2
    assert float(re.search(r"video (\S+),", output)[1]) < (0.03 if torch.cuda.is_available() else 1e-4)


@pytest.mark.parametrize("text", ["864x480x124", " 864 X 480 X 124 ", "864×480×124", "864*480*124"])
def test_clips_as_people_type_them(text):
    assert parser().parse_args(["bench", "--clips", text]).clips == [Clip(864, 480, 124)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("864x480", "WIDTHxHEIGHT"), ("850x480x124", "multiples of 32"), ("8192x8192x999", "more than")],
)
def test_a_bad_clip_is_explained(text, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--clips", text])
    assert message in capsys.readouterr().err


def test_devices_add_a_run_on_several_cards_to_each_of_our_modes():
    arguments = parser().parse_args(["bench", "--modes", "stock", "int8", "--devices", "0, 2"])
    modes = chosen(arguments.modes, arguments.devices)
    assert list(modes) == ["stock", "int8", "int8-multi"]
    assert (modes["int8-multi"].baseline, modes["int8-multi"].settings.devices) == ("int8", "cuda:0,cuda:2")
    assert list(chosen(arguments.modes, parser().parse_args(["bench"]).devices)) == ["stock", "int8"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_bench_without_a_gpu_says_so(capsys):
    assert main(["bench"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_writes_its_table_and_json(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    assert main(["bench", "--clips", "640x384x56", "--blocks", "1", "--json", str(tmp_path / "结果 1.json")]) == 0
    results = json.loads((tmp_path / "结果 1.json").read_text())
    modes = results["results"][0]["modes"]
    assert results["card"] in capsys.readouterr().out
    assert modes["lowest"]["peak_bytes"] < modes["stock"]["peak_bytes"]


def test_the_demo_runs_with_no_triton_installed(tmp_path):
    script = "import sys; sys.modules['triton'] = None; from h3lean.cli.main import main; sys.exit(main())"
    process = subprocess.run(
        [sys.executable, "-c", script, "demo", "-o", tmp_path / "demo.mp4"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "difference from stock" in process.stdout
