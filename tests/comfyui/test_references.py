"""H3 Lean VAE encodes a reference once, and leaves small jobs to the quickest path."""

import pytest
import torch
from support import error, randn

from benchmarks.probe_nodes.vaes import load_vae
from h3lean import NonFiniteError
from h3lean.bench import synthetic, synthetic_vae


def lean(vae):
    from h3lean.hosts.comfyui.nodes.decoding import H3LeanVAE

    return H3LeanVAE.execute(vae, device="default")[0]


@pytest.fixture
def vae():
    return lean(load_vae(synthetic.in_float32(synthetic_vae.video_vae(synthetic_vae.MINIATURE)), dtype=torch.float32))


@pytest.fixture
def encodes(monkeypatch):
    """The shapes that really went through an encoder."""
    from h3lean.hosts.comfyui.decoding import vae

    shapes, encode = [], vae._encode
    monkeypatch.setattr(vae, "_encode", lambda *call: shapes.append(call[1]) or encode(*call))
    return shapes


def pixels(frames=1, height=32, width=32, seed=0):
    return randn(frames, height, width, 3, seed=seed).sigmoid().cpu()


def test_editing_the_prompt_encodes_no_reference_again(vae, encodes):
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3ReferenceToVideo

    from benchmarks.qwen import MINIATURE, checkpoint, load_clip

    clip = load_clip(checkpoint(MINIATURE, "bf16"), MINIATURE)
    audio_vae = lean(load_vae(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO)))

    def references(prompt):
        sound = {"waveform": randn(1, 2, 3200).cpu(), "sample_rate": 32000}
        media = {"ref_images": {"ref_image_0": pixels(1, 64, 64)}, "ref_audios": {"ref_audio_0": sound}}
        models, size = {"clip": clip, "vae": vae, "audio_vae": audio_vae}, {"width": 64, "height": 64, "length": 5}
        [(_, extras)] = MiniMaxH3ReferenceToVideo.execute(prompt=prompt, **models, **size, **media)[0]
        return [value for each in extras["minimax_refs"] for value in each.values() if torch.is_tensor(value)]

    first, second = references("A fox"), references("A red fox")
    assert len(encodes) == len(first) == 2
    assert all(map(torch.equal, first, second))


def test_content_counts_and_not_the_tensor(vae, encodes, monkeypatch):
    from h3lean.hosts.comfyui.decoding import references

    monkeypatch.setattr(references, "PIECE_BYTES", 1000)
    video = pixels(5, 32, 64)
    expected = vae.encode(video).clone()
    vae.encode(video).zero_()
    assert torch.equal(vae.clone().encode(video.movedim(3, 1).contiguous().movedim(1, 3)), expected)
    assert len(encodes) == 1
    for count, place in enumerate([(0, 0, 0, 0), (2, 17, 5, 1), (4, 31, 63, 2)], 2):
        video[place] = video[place].nextafter(torch.tensor(2.0))
        vae.encode(video)
        assert len(encodes) == count
    vae.encode(video.view(5, 64, 32, 3))
    assert len(encodes) == 5


def patch(vae):
    vae.patcher.add_patches({"quant_conv.bias": ("diff", (torch.ones(48),))})


@pytest.mark.parametrize(
    "change",
    [
        patch,
        lambda vae: vae.first_stage_model.encoder.conv_in.weight[3, 1, 2, 1, 1].add_(0.5),
        lambda vae: vae.first_stage_model.latents_mean.add_(1),
        lambda vae: vae.first_stage_model.encoder.register_forward_hook(lambda *call: call[2] * 2),
        lambda vae: setattr(vae.first_stage_model, "_normalize_pixels", torch.neg),
        lambda vae: setattr(vae.first_stage_model, "tile_size", 128),
        lambda vae: setattr(vae, "process_input", torch.neg),
    ],
    ids=["patch", "weight", "buffer", "hook", "method", "tiles", "input"],
)
def test_any_change_to_the_vae_misses(vae, change):
    before = vae.encode(pixels(1, 32, 160))
    change(vae)
    assert not torch.equal(vae.encode(pixels(1, 32, 160)), before)


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_ENTRIES"])
def test_the_longest_unused_is_forgotten(vae, encodes, limit, monkeypatch):
    from h3lean.hosts.comfyui.decoding import references

    size = vae.encode(pixels()).nbytes
    monkeypatch.setattr(references, limit, 2 * size if limit == "MOST_BYTES" else 2)
    for seed, count in ((1, 2), (0, 2), (2, 3), (0, 3), (1, 4)):
        vae.encode(pixels(seed=seed))
        assert len(encodes) == count


def test_a_stills_tiles_go_in_batches(vae):
    import comfy.sd

    still, sizes = pixels(1, 272, 464), []
    with vae.first_stage_model.quant_conv.register_forward_hook(lambda *call: sizes.append(len(call[2]))):
        actual = vae.encode(still)
    assert sizes == [3, 3]
    assert error(actual, comfy.sd.VAE.encode(vae, still)) < 2e-3


@pytest.mark.parametrize("has_room", [True, False])
def test_one_tile_is_the_hosts_own_decode_whatever_is_free(vae, has_room, monkeypatch, tmp_path):
    import comfy.sd
    import folder_paths

    from h3lean.hosts.comfyui.decoding.memory import VaeHost

    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    monkeypatch.setattr(VaeHost, "has_room", lambda *_: has_room)
    latent, failures = randn(1, 24, 7, 2, 16), [torch.OutOfMemoryError]

    def fail(*_):
        if failures:
            raise failures.pop()

    with vae.first_stage_model.decoder.norm_out.register_forward_pre_hook(fail):
        assert torch.equal(vae.decode(latent), comfy.sd.VAE.decode(vae, latent))
    vae.first_stage_model.post_quant_conv.bias.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="is saved in"):
        vae.decode(latent)
