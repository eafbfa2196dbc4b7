import json

import pytest
import torch
from safetensors.torch import save_file
from support import error, randn

from h3lean import UnsupportedError
from h3lean.bench import synthetic, synthetic_vae
from h3lean.hosts.diffusers.vae_files import load_audio_vae, load_video_vae
from h3lean.weights.formats import is_convrot


@pytest.fixture(scope="module")
def tensors():
    return synthetic_vae.video_vae(synthetic_vae.MINIATURE)


def decode(source, dtype=torch.float32):
    with torch.no_grad():
        return load_video_vae(source, "cpu", dtype).decode(randn(1, 24, 7, 2, 2).cpu()).sample


def test_int8_weights_stay_int8_and_close_to_their_floats(tensors):
    assert is_convrot(load_video_vae(tensors, "cpu", torch.float16).decoder.transformer_blocks[0].attn.to_k.weight)
    assert 0 < error(decode(tensors, torch.float16), decode(synthetic.in_float32(tensors))) < 0.02


@pytest.mark.parametrize("scale", ["scale1", "scale2"])
def test_each_half_of_a_synthetic_block_matters(tensors, scale):
    name = f"decoder.transformer_blocks.1.{scale}"
    assert error(decode({**tensors, name: 0 * tensors[name]}), decode(tensors)) > 0.1


def test_quantization_may_be_described_in_the_header(tensors, tmp_path):
    stored = synthetic.as_stored(tensors)
    markers = [name for name in stored if name.endswith(".comfy_quant")]
    layers = {name.rpartition(".")[0]: json.loads(bytes(stored.pop(name).tolist())) for name in markers}
    save_file(stored, tmp_path / "vae", {"_quantization_metadata": json.dumps({"layers": layers})})
    assert torch.equal(decode(tmp_path / "vae"), decode(tensors))
    save_file(stored, tmp_path / "unmarked")
    with pytest.raises(UnsupportedError, match="unmarked"):
        decode(tmp_path / "unmarked")


def test_the_wrong_file_is_refused(tensors, tmp_path):
    with pytest.raises(UnsupportedError, match="is H3's video VAE, not H3's audio VAE"):
        load_audio_vae(tensors, "cpu")
    with pytest.raises(UnsupportedError, match="is not H3's video VAE"):
        decode({"weight": torch.zeros(1)})
    with pytest.raises(UnsupportedError, match=r"lacks decoder\.proj_out\.bias"):
        decode({name: tensor for name, tensor in tensors.items() if name != "decoder.proj_out.bias"})
    with pytest.raises(UnsupportedError, match="variant"):
        decode({**tensors, "decoder.proj_out.bias": torch.zeros(768)})
    (tmp_path / "page").write_text("<html>")
    for path in (tmp_path / "page", tmp_path / "absent", tmp_path):
        with pytest.raises(UnsupportedError, match="cannot be read as a safetensors file"):
            decode(path)
