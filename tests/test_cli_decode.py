import weakref
from dataclasses import replace
from unittest import mock

import av
import numpy
import pytest
import torch
from safetensors.torch import save_file
from support import error, randn

import h3lean
from h3lean.bench import synthetic, synthetic_vae
from h3lean.cli.main import main
from h3lean.hosts.diffusers.vae_files import load_audio_vae, load_video_vae

VIDEO, AUDIO = randn(1, 24, 7, 4, 6), randn(1, 32, 2, 37)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for weights in ("int8", "fp16"):
        tensors = synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights))
        save_file(synthetic.as_stored(tensors), weights)
    save_file(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO), "audio")
    h3lean.save_latent("草稿.h3latent", VIDEO, AUDIO)
    h3lean.save_latent("H3_2", randn(1, 24, 12, 4, 6, seed=1), randn(1, 32, 2, 65), segment=2)
    h3lean.save_latent("H3_3", VIDEO, AUDIO, segment=3)
    h3lean.save_latent("wide", randn(1, 24, 2, 4, 8), randn(1, 32, 2, 8), segment=2)
    return tmp_path


def vaes(folder):
    return {
        "vae": load_video_vae(folder / "fp16", "cpu", torch.float32),
        "audio_vae": load_audio_vae(folder / "audio", "cpu"),
    }


def stream(path, kind):
    with av.open(str(path)) as container:
        frames = [
            frame.to_ndarray(**({"format": "rgb48le"} if kind == "video" else {}))
            for frame in container.decode(**{kind: 0})
        ]
    return (numpy.stack(frames) if kind == "video" else numpy.concatenate(frames, 1)).astype(float)


@pytest.mark.parametrize("weights", ["int8", "fp16"])
def test_a_saved_run_is_finished(folder, weights):
    assert main(["decode", "草稿.h3latent", "--vae", weights, "--audio-vae", "audio", "-o", "new/成片 1.mp4"]) == 0
    h3lean.save_video("reference.mp4", VIDEO, AUDIO, **vaes(folder))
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
        ("草稿.h3latent --vae int8 -o out.mp4 --format prores", "ends in .mov"),
        ("草稿.h3latent --vae int8 -o out.mp4 --crf 99", "crf runs from 0 to 51"),
        ("草稿.h3latent --vae . -o out.mp4", "diffusers' format"),
        ("草稿.h3latent H3_3 --vae absent -o out.mp4", "lack segment 2"),
        ("草稿.h3latent wide --vae absent -o out.mp4", "wide is 128x64, but 草稿.h3latent is 96x64"),
        ("H3_2 H3_3 --vae absent -o out.mp4 --overlap-frames 22", "H3_3 has 22 frames"),
        ("H3_2 H3_3 --vae absent -o out.mp4 --overlap-frames -1", "cannot overlap by -1"),
        ("草稿.h3latent --vae int8 -o out.mp4 --device cuda:99", "There is no device"),
    ],
)
def test_mistakes_are_explained_and_cost_nothing(folder, arguments, message, capsys):
    assert main(["decode", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (folder / "out.mp4").exists()
    assert h3lean.load_latent("草稿.h3latent").verified


def test_several_files_make_one_film(folder):
    common = ["--vae", "fp16", "--audio-vae", "audio", "--device", "cpu", "-o"]
    assert main(["decode", "草稿.h3latent", "H3_?", "--overlap-frames", "5", *common, "film.mkv"]) == 0
    for name in ("草稿.h3latent", "H3_2"):
        assert main(["decode", name, *common, f"{name}.mkv"]) == 0
    first, second = stream("草稿.h3latent.mkv", "video"), stream("H3_2.mkv", "video")
    assert numpy.array_equal(stream("film.mkv", "video"), numpy.concatenate([first, second[5:], first[5:]]))
    assert stream("film.mkv", "audio").size == 2 * round(73 / 24 * 32000)
    assert main(["decode", "草稿.h3latent", "H3_3", "--allow-gaps", *common, "gap.mov"]) == 0


def test_a_film_holds_one_segment_at_a_time(folder):
    videos, held = [], []

    def watched(file):
        held.append(sum(each() is not None for each in videos))
        latent = h3lean.load_latent(file)
        videos.append(weakref.ref(latent.video))
        return latent

    with mock.patch("h3lean.cli.decode.load_latent", watched):
        assert main(["decode", "草稿.h3latent", "H3_2", "H3_3", "--vae", "fp16", "-o", "film.mp4"]) == 0
    assert held == [0] * 6


def test_no_file_is_replaced_without_force_and_no_input_at_all(folder, capsys):
    (folder / "old.mp4").write_text("an earlier video")
    (folder / "in.mp4").hardlink_to("草稿.h3latent")
    decode = ["decode", "草稿.h3latent", "--vae", "fp16", "-o"]
    for arguments, message in (
        ([*decode, "old.mp4"], "add --force"),
        (["demo", "-o", "old.mp4"], "add --force"),
        ([*decode, "in.mp4", "--force"], "is also an input"),
        (["demo", "-o", "草稿.h3latent", "--force"], "ends in .mp4"),
    ):
        assert main(arguments) == 1
        assert message in capsys.readouterr().err
    assert (folder / "old.mp4").read_text() == "an earlier video"
    assert h3lean.load_latent("in.mp4").verified
    assert main([*decode, "old.mp4", "--force"]) == 0
    assert len(stream("old.mp4", "video")) == 22


def test_a_damaged_audio_vae_is_named(folder, capsys):
    tensors = synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO)
    tensors["decoder.conv_post.weight"] *= torch.nan
    save_file(tensors, "audio")
    assert main(["decode", "草稿.h3latent", "--vae", "fp16", "--audio-vae", "audio", "-o", "out.mp4"]) == 1
    assert "audio VAE produced NaN" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_vaes_may_be_diffusers_folders(folder, capsys):
    models = vaes(folder)
    stock = type(models["audio_vae"]).from_config(models["audio_vae"].config)
    for name, module in stock.named_modules():
        if hasattr(module, "weight_g"):  # ComfyUI's file has these folded in
            torch.nn.utils.weight_norm(models["audio_vae"].get_submodule(name))
    for name, model in models.items():
        model.save_pretrained(folder / "H3" / name)
    h3lean.save_video("reference.mkv", VIDEO, AUDIO, **models)
    decode = ["decode", "草稿.h3latent", "--device", "cpu", "--force", "-o", "out.mkv"]
    for vae, audio_vae in (("H3", "H3"), ("H3/vae/diffusion_pytorch_model.safetensors", "H3/audio_vae/")):
        assert main([*decode, "--vae", vae, "--audio-vae", audio_vae]) == 0
        for kind in ("video", "audio"):
            assert error(*(torch.from_numpy(stream(name, kind)) for name in ("out.mkv", "reference.mkv"))) < 1e-4
    assert main([*decode, "--vae", "H3/audio_vae"]) == 1
    assert "it holds AutoencoderKLMiniMaxH3Audio" in capsys.readouterr().err


def test_the_pipelines_latents_are_taken_as_they_come(folder):
    channels, models = AUDIO[0].transpose(0, 1).contiguous(), vaes(folder)
    assert torch.equal(h3lean.load_latent(h3lean.save_latent("piped", VIDEO, channels)).audio, AUDIO.cpu())
    piped, plain = (h3lean.save_video(f"{each.ndim}.mkv", VIDEO, each, **models) for each in (channels, AUDIO))
    assert numpy.array_equal(stream(piped, "audio"), stream(plain, "audio"))
    with pytest.raises(h3lean.UnsupportedError, match="needs `audio_vae`"):
        h3lean.save_video("out.mp4", VIDEO, channels, vae=models["vae"])
    with pytest.raises(h3lean.UnsupportedError, match="`vae` must be"):
        h3lean.save_video("out.mp4", VIDEO, vae=models["audio_vae"])


def test_inspect_takes_several_paths(folder, capsys):
    assert main(["inspect", "草稿.h3latent", "H3_*", "~a.h3latent"]) == 1
    printed = capsys.readouterr()
    assert [line.split()[1] for line in printed.out.splitlines() if line.startswith("segment")] == ["1", "2", "3"]
    assert "~a.h3latent" in printed.err
