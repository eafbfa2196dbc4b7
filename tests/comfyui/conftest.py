import os
from pathlib import Path

import pytest
import torch
from support import miniature

from h3lean.bench import in_comfyui, synthetic


def pytest_runtest_setup():
    if not os.environ.get("COMFYUI_PATH"):
        pytest.skip("set COMFYUI_PATH to a ComfyUI folder to run the host tests")


@pytest.fixture(scope="session", autouse=True)
def comfyui():
    folder = Path(os.environ["COMFYUI_PATH"])
    in_comfyui.import_comfyui(folder)
    return folder


@pytest.fixture(autouse=True)
def as_in_the_server():
    with torch.inference_mode():
        yield


@pytest.fixture
def model():
    return in_comfyui.load(synthetic.in_float32(miniature()), torch.float32)


@pytest.fixture
def int8_model():
    return in_comfyui.load(synthetic.as_stored(miniature("int8")), torch.bfloat16)
