import re

import pytest
import torch
from support import identical, randn

import h3lean

VIDEO, AUDIO = randn(1, 24, 7, 4, 6).cpu(), randn(1, 32, 2, 37).cpu()


@pytest.fixture
def rescued(tmp_path, monkeypatch):
    from h3lean.hosts.comfyui.checkpoints.rescue import rescued

    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path / "output"))
    monkeypatch.setattr("folder_paths.input_directory", str(tmp_path / "input"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return rescued


def load_as_told(error):
    from h3lean.hosts.comfyui.checkpoints import latents

    prefix, segment, frames = re.search(r"prefix (.+), segment_index (\d+), expected_frames (\d+)", str(error)).groups()
    return latents.to_host(latents.read(prefix, int(segment), int(frames))[1])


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


@pytest.mark.parametrize("cause", ["produced NaN", "Connect the audio VAE"])
def test_a_stock_audio_decode_that_goes_wrong_keeps_both_streams(rescued, cause):
    from comfy.nested_tensor import NestedTensor
    from comfy_extras.nodes_audio import vae_decode_audio

    from benchmarks.probe_nodes.vaes import load_vae
    from h3lean.bench import synthetic, synthetic_vae
    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    tensors = synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO)
    tensors["decoder.conv_post.weight"] *= torch.nan
    vae = load_vae(
        tensors if "NaN" in cause else synthetic.in_float32(synthetic_vae.video_vae(synthetic_vae.MINIATURE))
    )
    with pytest.raises(h3lean.H3LeanError, match=cause) as caught:
        vae_decode_audio(make_lean_vae(vae), {"samples": NestedTensor([VIDEO, AUDIO])})
    assert identical(load_as_told(caught.value)["samples"].unbind(), (VIDEO, AUDIO))


def test_video_alone_is_rescued(rescued):
    with pytest.raises(h3lean.DoesNotFitError, match="without its audio") as caught, rescued(VIDEO.clone()):
        raise h3lean.DoesNotFitError("too large")
    assert torch.equal(load_as_told(caught.value)["samples"], VIDEO)


@pytest.mark.parametrize("given", [0, 1])
def test_either_stream_of_another_packs_list_brings_the_other_and_the_mask(rescued, given):
    latent = {"samples": [VIDEO.clone(), AUDIO.clone()], "noise_mask": torch.ones(1, 1, 7, 4, 6)}
    with pytest.raises(h3lean.H3LeanError) as caught, rescued(latent["samples"][given]):
        raise KeyError
    loaded = load_as_told(caught.value)
    assert identical([*loaded["samples"].unbind(), loaded["noise_mask"]], (VIDEO, AUDIO, latent["noise_mask"]))


@pytest.mark.parametrize(
    ("streams", "kept"), [((VIDEO, AUDIO * torch.nan), VIDEO), ((VIDEO / 0, AUDIO), AUDIO), ((AUDIO + 1,), AUDIO + 1)]
)
def test_whatever_stream_is_sound_is_kept(rescued, streams, kept):
    with pytest.raises(h3lean.H3LeanError, match="without its") as caught, rescued(*streams):
        raise KeyError
    assert torch.equal(load_as_told(caught.value)["samples"], kept)


@pytest.mark.parametrize("blocked", ["output/latents", "output"])
def test_another_folder_is_tried(rescued, tmp_path, blocked):
    (tmp_path / blocked).parent.mkdir(exist_ok=True)
    (tmp_path / blocked).write_text("in the way")
    with pytest.raises(h3lean.H3LeanError) as caught, rescued(VIDEO, AUDIO):
        raise KeyError
    assert identical(load_as_told(caught.value)["samples"].unbind(), (VIDEO, AUDIO))


def test_the_last_resort_is_outside_comfyui(rescued, tmp_path):
    for name in ("output", "input"):
        (tmp_path / name).write_text("in the way")
    with pytest.raises(h3lean.H3LeanError, match="Move the file") as caught, rescued(VIDEO, AUDIO):
        raise KeyError
    assert torch.equal(h3lean.load_latent(re.search("saved in (.*)", str(caught.value))[1]).video, VIDEO)


def test_a_failure_to_save_does_not_hide_the_first_error(rescued, tmp_path):
    expected = r"no room\s+The latent could not be saved either: .*NaN"
    with pytest.raises(torch.OutOfMemoryError, match=expected), rescued(VIDEO / 0):
        raise torch.OutOfMemoryError("no room")
    assert not list(tmp_path.iterdir())


def test_a_cancel_saves_nothing(rescued, tmp_path):
    from comfy.model_management import InterruptProcessingException

    with pytest.raises(InterruptProcessingException), rescued(VIDEO, AUDIO):
        raise InterruptProcessingException
    assert not list(tmp_path.iterdir())
