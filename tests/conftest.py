import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def whole_windows(monkeypatch):
    """A decode takes all tiles at once, which a miniature's would not."""
    from h3lean.hosts.decoding import LeanDecoder
    from h3lean.vae.needs import UNLIMITED

    needs = LeanDecoder.needs
    monkeypatch.setattr(LeanDecoder, "needs", lambda self, shape, _: needs(self, shape, UNLIMITED))


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper"} and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "hopper" in marks and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
