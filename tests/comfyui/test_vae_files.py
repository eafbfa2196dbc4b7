"""The same VAE file in ComfyUI and in diffusers."""

import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import DEVICE, error, randn

import h3lean
from benchmarks.probe_nodes.vaes import load_vae
from h3lean.bench import synthetic, synthetic_vae
from h3lean.hosts.diffusers.vae_files import load_audio_vae, load_video_vae

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def per_channel(values, dimensions):
    return torch.tensor(values, device=DEVICE).view(-1, *[1] * dimensions)


def in_both(tensors, tmp_path, caplog):
    stored = {name: tensor.contiguous() for name, tensor in synthetic.as_stored(tensors).items()}
    save_file(stored, tmp_path / "vae.safetensors")
    with caplog.at_level(logging.DEBUG):
        host = load_vae(stored, dtype=torch.float32)
    assert "VAE keys" not in caplog.text  # neither missing nor left over
    return host, tmp_path / "vae.safetensors"


def pixels_of(vae, latent):
    raw = vae.decode(latent * per_channel(vae.config.latents_std, 3) + per_channel(vae.config.latents_mean, 3)).sample
    return raw * per_channel(PIXEL_STD, 3) + per_channel(PIXEL_MEAN, 3)


@pytest.mark.parametrize(("weights", "tolerance"), [("fp16", 1e-5), ("int8", 5e-3)])
def test_video_decodes_as_in_comfyui(weights, tolerance, tmp_path, caplog):
    tensors = synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights))
    host, path = in_both(tensors, tmp_path, caplog)
    vae, latent = load_video_vae(path, DEVICE, torch.float32), randn(1, 24, 7, 4, 18)
    pixels = pixels_of(vae, latent)
    assert 0.95 < ((pixels > 0) & (pixels < 1)).float().mean() < 1
    assert error(pixels.clamp(0, 1).movedim(1, -1).cpu(), host.decode(latent)) < tolerance


@pytest.mark.parametrize("latents", [2, 3, 6, 8, 12])
def test_clips_of_any_length_decode_as_in_comfyui(latents, tmp_path, caplog):
    host, path = in_both(synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights="fp16")), tmp_path, caplog)
    vae, latent = h3lean.optimize(load_video_vae(path, DEVICE, torch.float32)), randn(1, 24, latents, 2, 18)
    assert error(pixels_of(vae, latent).clamp(0, 1).movedim(1, -1).cpu(), host.decode(latent)) < 1e-4


def test_video_encodes_as_in_comfyui(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or each host adds its own rounding on a GPU
    host, path = in_both(synthetic_vae.video_vae(synthetic_vae.MINIATURE), tmp_path, caplog)
    vae, pixels = load_video_vae(path, DEVICE, torch.float32), randn(1, 3, 5, 32, 32).sigmoid()
    raw = vae.encode((pixels - per_channel(PIXEL_MEAN, 3)) / per_channel(PIXEL_STD, 3)).latent_dist.mode()
    latent = (raw - per_channel(vae.config.latents_mean, 3)) / per_channel(vae.config.latents_std, 3)
    assert error(latent.cpu(), host.encode(pixels[0].movedim(0, -1))) < 2e-3


def test_audio_decodes_as_in_comfyui(tmp_path, caplog):
    host, path = in_both(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO), tmp_path, caplog)
    vae, latent = load_audio_vae(path, DEVICE), randn(1, 32, 2, 9)
    channels = latent[0].transpose(0, 1) * per_channel(vae.config.latents_std, 1)
    sound = vae.decode(channels + per_channel(vae.config.latents_mean, 1)).sample[:, 0]
    assert 0.01 < sound.std() < 0.5
    assert error(sound.T.cpu(), host.decode(latent)[0]) < 2e-3


def test_the_default_recipes_have_the_released_shapes(monkeypatch):
    from comfy.ldm.minimax import audio_vae, vae

    def describe_only(build, name, *shape, **_):
        build.tensors[name] = torch.empty(shape, device="meta")

    monkeypatch.setattr(synthetic_vae._Builder, "normal", describe_only)
    ours = synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights="fp16"))
    ours_audio = synthetic_vae.audio_vae(synthetic_vae.AudioRecipe())
    with torch.device("meta"):
        pairs = (ours, vae.MiniMaxH3VideoVAE()), (ours_audio, audio_vae.MiniMaxH3AudioVAE())
    for tensors, model in pairs:
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (tensors, model.state_dict())]
        assert shapes[0] == shapes[1]
