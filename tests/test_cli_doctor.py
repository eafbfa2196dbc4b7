import getpass
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import CLIP, DEVICE

from h3lean.bench import synthetic
from h3lean.bench.in_diffusers import DiffusersSubject
from h3lean.cli import doctor, examination
from h3lean.cli.main import main

PACKAGE = Path(__file__).parents[1] / "h3lean"


@pytest.fixture(scope="module")
def findings():
    return doctor._findings(None)


def test_the_text_and_the_json(capsys, monkeypatch, findings):
    monkeypatch.setattr(doctor, "_findings", lambda _: findings)
    assert main(["doctor", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert ("modes" in printed["block"]) == torch.cuda.is_available()
    assert main(["doctor"]) == 0
    assert f"Backend: {printed['cards'][0]['backend']}" in capsys.readouterr().out


def test_one_block_beside_stock(findings):
    recipe = synthetic.Recipe(synthetic.MINIATURE.widths, blocks=1)
    block = examination.one_block(DiffusersSubject, DEVICE, True, recipe, CLIP)
    assert list(block["modes"]) == ["stock", "lean", "lowest", "shared"]
    assert all(0 < row["video_error"] < 1.5 * block["modes"]["stock"]["video_error"] for row in block["modes"].values())
    assert sum(" ms, " in line for line in doctor._lines(findings | {"block": block})) == 4


@pytest.mark.parametrize(
    ("system", "changes", "expected"),
    [
        ("Linux", {}, []),
        ("Linux", {"cuda": "12.8"}, ["cu130"]),
        ("Linux", {"capability": []}, ["torch does not see it"]),
        ("Linux", {"kitchen": {"compiled kernels": True, "sparse attention": False}}, ["--upgrade comfy-kitchen"]),
        ("Windows-11", {"self_tests": {"Triton": "off"}}, ["triton-windows", "Prefer No Sysmem Fallback"]),
        ("Linux", {"self_tests": {"Triton": "off"}, "capability": [7, 5]}, []),
    ],
)
def test_cures(system, changes, expected):
    kitchen = {"compiled kernels": True, "sparse attention": True}
    card = {"capability": [8, 9], "cuda": "13.0", "kitchen": kitchen, "self_tests": {"Triton": "passed"}}
    cures = doctor.cures({"system": system, "driver": "581.15", "cards": [card | changes]})
    assert all(words in cure for words, cure in zip(expected, cures, strict=True))


def test_the_users_name_is_left_out(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "Ann Lee")
    paths = [r"C:\Users\ann lee\python.exe", "/tmp/torchinductor_Ann Lee"]
    assert doctor._anonymous({"cures": paths}) == {"cures": [r"C:\Users\USER\python.exe", "/tmp/torchinductor_USER"]}


@pytest.mark.parametrize("ending", ["", "__main__.py"])
def test_an_isolated_python_with_no_packages(tmp_path, ending):
    """A copy without pyproject.toml beside it is what a wheel installs."""
    package = shutil.copytree(PACKAGE, tmp_path / "my nodes" / "h3lean", ignore=shutil.ignore_patterns("__pycache__"))

    def run(*arguments):
        command = [sys.executable, "-I", "-S", package / ending, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "torch not installed" in run("doctor").stdout
    assert "15,655 tokens" in run("plan", "--card", "3060").stdout
    message = run("demo").stderr
    assert "torch is not installed" in message
    assert f"{sys.executable} -m pip install 'h3lean[standalone]'".replace("'", "") in message.replace("'", "")
