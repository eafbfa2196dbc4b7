import re

import pytest
import torch
from support import identical, randn

import h3lean

VIDEO, AUDIO = randn(1, 24, 7, 4, 6).cpu(), randn(1, 32, 2, 37).cpu()


@pytest.fixture
def rescued(tmp_path, monkeypatch):
    from h3lean.hosts.comfyui.checkpoints.rescue import rescued

    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path))
    return rescued


def load_as_told(error):
    from h3lean.hosts.comfyui.checkpoints import latents

    prefix, segment, frames = re.search(
        r"prefix (\S+), segment_index (\d+), expected_frames (\d+)", str(error)
    ).groups()
    return latents.load(prefix, int(segment), int(frames))


def test_out_of_memory_stays_out_of_memory_and_says_where_the_latent_is(rescued, tmp_path):
    from comfy.model_management import is_oom

    for _ in range(2):
        with pytest.raises(RuntimeError, match="no room") as caught, rescued(VIDEO, AUDIO), rescued(VIDEO, AUDIO):
            raise torch.OutOfMemoryError("no room")
    assert is_oom(caught.value)
    [path] = tmp_path.rglob("*.h3latent")
    assert str(caught.value).count(str(path)) == 1
    assert identical(load_as_told(caught.value)["samples"].unbind(), (VIDEO, AUDIO))


def test_the_audio_is_found_behind_a_stock_decode_node(rescued):
    import nodes
    from comfy.nested_tensor import NestedTensor

    class Failing:
        def decode(self, video):
            with rescued(video):
                raise KeyError("broken")

    with pytest.raises(h3lean.H3LeanError, match="KeyError: 'broken'") as caught:
        nodes.VAEDecode().decode(Failing(), {"samples": NestedTensor([VIDEO, AUDIO])})
    assert isinstance(caught.value.__cause__, KeyError)
    assert identical(load_as_told(caught.value)["samples"].unbind(), (VIDEO, AUDIO))


def test_video_alone_is_rescued(rescued):
    with pytest.raises(h3lean.DoesNotFitError, match="without its audio") as caught, rescued(VIDEO):
        raise h3lean.DoesNotFitError("too large")
    assert torch.equal(load_as_told(caught.value)["samples"], VIDEO)


def test_a_failure_to_save_does_not_hide_the_first_error(rescued, tmp_path):
    (tmp_path / "latents").write_text("in the way")
    with pytest.raises(torch.OutOfMemoryError, match=r"no room\s+The latent could not be saved"), rescued(VIDEO):
        raise torch.OutOfMemoryError("no room")


def test_a_cancel_saves_nothing(rescued, tmp_path):
    from comfy.model_management import InterruptProcessingException

    with pytest.raises(InterruptProcessingException), rescued(VIDEO, AUDIO):
        raise InterruptProcessingException
    assert not list(tmp_path.iterdir())
