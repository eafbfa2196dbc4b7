from dataclasses import replace

import av
import numpy
import pytest
import torch
from safetensors.torch import save_file
from support import randn

import h3lean
from h3lean.bench import synthetic, synthetic_vae
from h3lean.cli.main import main
from h3lean.hosts.diffusers.vae_files import load_audio_vae, load_video_vae
from h3lean.hosts.diffusers.video import decode_to_file

VIDEO, AUDIO = randn(1, 24, 7, 4, 6), randn(1, 32, 2, 37)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for weights in ("int8", "fp16"):
        tensors = synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights))
        save_file(synthetic.as_stored(tensors), weights)
    save_file(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO), "audio")
    h3lean.save_latent("草稿.h3latent", VIDEO, AUDIO)
    return tmp_path


def stream(path, kind):
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray() for frame in container.decode(**{kind: 0})]
    return (numpy.stack(frames) if kind == "video" else numpy.concatenate(frames, 1)).astype(float)


@pytest.mark.parametrize("weights", ["int8", "fp16"])
def test_a_saved_run_is_finished(folder, weights):
    assert main(["decode", "草稿.h3latent", "--vae", weights, "--audio-vae", "audio", "-o", "new/成片 1.mp4"]) == 0
    vaes = load_video_vae(folder / "fp16", "cpu", torch.float32), load_audio_vae(folder / "audio", "cpu")
    decode_to_file(*vaes, VIDEO.cpu(), AUDIO.cpu(), folder / "reference.mp4")
    assert len(stream("new/成片 1.mp4", "video")) == 22
    for kind in ("video", "audio"):
        ours, reference = stream("new/成片 1.mp4", kind), stream("reference.mp4", kind)
        assert numpy.corrcoef(ours.ravel(), reference.ravel())[0, 1] > 0.9


def test_a_silent_video_is_announced(folder, capsys):
    assert main(["decode", "草稿.h3latent", "--vae", "int8", "-o", "out.mp4"]) == 0
    assert "silent" in capsys.readouterr().err
    with av.open("out.mp4") as container:
        assert [each.type for each in container.streams] == ["video"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("草稿.h3latent --vae audio --audio-vae int8 -o out.mp4", "is H3's video VAE, not H3's audio VAE"),
        ("int8 --vae int8 -o out.mp4", "another kind of safetensors file"),
        ("草稿.h3latent --vae int8 -o 草稿.h3latent", "ends in .mp4"),
        ("草稿.h3latent --vae int8 -o out.mp4 --device cuda:99", "There is no device"),
    ],
)
def test_mistakes_are_explained_and_cost_nothing(folder, arguments, message, capsys):
    assert main(["decode", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (folder / "out.mp4").exists()
    assert h3lean.load_latent("草稿.h3latent").verified
