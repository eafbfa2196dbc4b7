"""What only later ComfyUI releases have: the image model, its VAE and the allocation graph."""

from unittest import mock

import pytest
import torch
from sampling import ROUNDING, conditioning, lean, needs, record, sample
from support import CUT, DEVICE, error, identical, miniature, randn

from h3lean.bench import in_comfyui, synthetic


def test_the_image_model():
    import comfy.sample

    needs("comfy.ldm.minimax.model", "MiniMaxH3ImageModel")
    tensors = {name: each for name, each in synthetic.in_float32(miniature()).items() if "audio" not in name}
    model, latent = in_comfyui.load(tensors, torch.float32), torch.zeros(1, 24, 1, 96, 92)

    def picture(patcher):
        noise, text = comfy.sample.prepare_noise(latent, 0), conditioning()
        return comfy.sample.sample(patcher, noise, 1, 1.0, "euler", "simple", text, text, latent, seed=0)

    assert error(picture(lean(model, **CUT)), picture(model)) < ROUNDING


def test_a_vae_with_rope_on_two_axes_takes_the_library_path(monkeypatch):
    from comfy.ldm.minimax import vae as h3

    from h3lean.backends import select
    from h3lean.hosts.comfyui.decoding.decoder import lean_decoder

    needs("comfy.ldm.minimax.vae", "MiniMaxH3ImageVAE")
    monkeypatch.setattr(select, "_capability", lambda _: (9, 0))
    monkeypatch.setattr(select, "failure", lambda *_: None)
    with torch.device("meta"):
        vaes = h3.MiniMaxH3VideoVAE(num_layers=1), h3.MiniMaxH3ImageVAE(num_layers=1)
    video, image = (lean_decoder(each, DEVICE, torch.float16, "auto", shared=True).report for each in vaes)
    assert (video, image) == ("Hopper kernels", "library kernels (as the model has unusual heads)")


@pytest.mark.gpu
def test_and_decodes_as_stock():
    import comfy.sd
    from comfy.ldm.minimax import vae as h3

    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    needs("comfy.ldm.minimax.vae", "MiniMaxH3ImageVAE")
    shapes = h3.MiniMaxH3ImageVAE(num_layers=2).state_dict()
    tensors = {
        name: randn(*each.shape, seed=len(name)).cpu() * (each[0].numel() ** -0.5) for name, each in shapes.items()
    }
    vae, latent = comfy.sd.VAE(tensors), randn(1, 24, 1, 24, 32)
    assert error(make_lean_vae(vae).decode(latent), vae.decode(latent)) < 2e-3


def test_the_allocation_graph_ends_before_any_wrapper_or_block_runs(model, monkeypatch):
    needs("comfy.model_prefetch", "malloc_graph_end")
    events = []
    monkeypatch.setattr("comfy.model_prefetch.malloc_graph_enabled", lambda _: True)
    monkeypatch.setattr("comfy.model_prefetch.malloc_graph_begin", lambda _: events.append("begin"))
    monkeypatch.setattr("comfy.model_prefetch.malloc_graph_end", lambda: events.append("end"))
    model.add_wrapper("diffusion_model", lambda executor, *a, **k: events.append("wrapper") or executor(*a, **k))
    sample(lean(model))
    assert events[:3] == ["begin", "end", "wrapper"]


def test_a_failed_graph_is_retried_once(int8_model):
    expected, patched = sample(lean(int8_model)), lean(int8_model)
    failure = mock.Mock(side_effect=[RuntimeError("aimdo memory compile error"), None])
    patched.set_model_patch_replace(
        lambda args, extra: failure() or extra["original_block"](args), "dit", "double_block", 1
    )
    assert identical(sample(patched), expected)
    assert record(patched).repeats == 1
    failure.side_effect = RuntimeError("aimdo memory compile error")
    with pytest.raises(RuntimeError, match="aimdo"):
        sample(patched)
    assert failure.call_count == 4
