"""One file through `h3lean.load_transformer` and through ComfyUI, with each host's own packing of the sequence."""

import inspect

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise as pipeline
from hypothesis import given
from hypothesis import strategies as st
from pipelines import checkpoint, write
from sampling import ROUNDING, lean
from support import CUT, DEVICE, TEXT_TOKENS, error, randn

import h3lean
from benchmarks.packing import packed
from h3lean import Sparse
from h3lean.bench import in_comfyui, synthetic
from h3lean.geometry import Clip
from h3lean.hosts.diffusers.layout import layout_of

CLIP = Clip(288, 256, 22)


def reference(kind, frames=1, size=(8, 6), sound=0):
    picture = {
        "latent_t": frames,
        "latent_h": size[0],
        "latent_w": size[1],
        "latent": randn(1, 24, frames, *size).cpu(),
    }
    audio = {"audio_latent": randn(1, 32, 2, sound).cpu()} if sound else {}
    return {"kind": kind, "ref_audio_t": sound, **audio, **(picture if kind != "audio" else {})}


def references():
    videos = reference("video", 2), reference("video_audio", 7, sound=37)
    return [reference("image"), reference("image"), *videos, reference("audio", sound=9), reference("audio", sound=5)]


def second_step(path, dtype, refs, **settings):
    """ComfyUI's inputs as diffusers' arguments, and its velocities. It is stock unless there are `settings`."""
    import comfy.utils
    from comfy.patcher_extension import WrappersMP

    seen, text = [], synthetic.text_states(synthetic.MINIATURE.text_width, TEXT_TOKENS, sinks=False)

    def watch(execute, x, timestep, *args, **kwargs):
        seen.append(([each.clone() for each in x], float(timestep[0]) / 1000, execute(x, timestep, *args, **kwargs)))
        return [each.clone() for each in seen[-1][2]]

    patcher = in_comfyui.load(comfy.utils.load_torch_file(str(path)), dtype)
    patcher.add_wrapper(WrappersMP.DIFFUSION_MODEL, watch)
    extras = {"minimax_refs": refs, "minimax_visual_cond_noise_aug": 1.0}
    in_comfyui.sample(lean(patcher, **settings) if settings else patcher, CLIP, 2, [[text, extras]])
    (video, audio), sigma, (video_result, audio_result) = seen[-1]

    def rows(video, audio):
        return pipeline.patchify_video_latents(video.float().cpu(), (1, 2, 2)), audio[0].flatten(1).T.float().cpu()

    times = 1 - sigma, 1 - sigma / (4 - 3 * sigma), 1.0, 1.0  # the audio's shift is a quarter of the video's
    arguments = packed(CLIP, *rows(video, audio), torch.ones(TEXT_TOKENS), refs, times)
    arguments = {name: each.to(DEVICE) for name, each in (arguments | {"encoder_hidden_states": text}).items()}
    return arguments, rows(-video_result, -audio_result)


def velocities(path, dtype, arguments, **settings):
    video, audio = h3lean.load_transformer(path, dtype=dtype, **settings)(**arguments, return_dict=False)
    return video[0, -CLIP.video_tokens :].cpu(), audio[0, -CLIP.audio_tokens :].cpu()


@pytest.mark.parametrize("pruned", [True, False])
def test_floats_match_stock_comfyui_to_rounding(tmp_path, pruned):
    path = write(tmp_path / "model.safetensors", checkpoint(pruned=pruned))
    arguments, expected = second_step(path, torch.float32, references())
    assert error(velocities(path, torch.float32, arguments, **CUT), expected) < ROUNDING


@pytest.mark.parametrize(("weights", "pruned"), [("int8", True), ("int8", False), ("bf16", True)])
def test_in_bf16_the_error_is_that_of_stock_comfyui(tmp_path, weights, pruned):
    tensors = checkpoint(weights, pruned=pruned)
    path = write(tmp_path / "model.safetensors", tensors)
    arguments, (stock, _) = second_step(path, torch.bfloat16, [])
    exact, _ = velocities(write(tmp_path / "exact", synthetic.in_float32(tensors)), torch.float32, arguments)
    assert error(velocities(path, torch.bfloat16, arguments)[0], exact) < 1.05 * error(stock, exact)


@pytest.mark.parametrize("refs", [list, references])
def test_a_gated_file_with_vsa(tmp_path, refs):
    from comfy.ldm.minimax.model import Attention

    if "gate_compress" not in inspect.signature(Attention).parameters:
        pytest.skip("this ComfyUI does not load FastH3's gate")
    path, vsa = write(tmp_path / "model.safetensors", checkpoint(gated=True)), Sparse("vsa", 0.2, "all", 0)
    arguments, expected = second_step(path, torch.float32, refs(), sparse=vsa)
    ours = velocities(path, torch.float32, arguments, sparse=vsa, **CUT)
    assert error(ours, expected) < (ROUNDING if DEVICE.type == "cpu" else 0.03)
    assert error(ours, velocities(path, torch.float32, arguments)) > 0.05


KINDS = st.one_of(
    st.just(("image", 1, 0)),
    st.tuples(st.just("audio"), st.just(1), st.integers(1, 40)),
    st.tuples(st.just("video"), st.sampled_from([2, 7, 12]), st.just(0)),
    st.tuples(st.just("video_audio"), st.sampled_from([2, 7]), st.integers(1, 40)),
)


@given(st.lists(st.tuples(KINDS, st.sampled_from([(2, 2), (4, 6)])), max_size=5))
def test_the_segments_are_comfyuis(described):
    from comfy.ldm.minimax.model import PackedLayout

    refs, clip = [reference(kind, frames, size, sound) for (kind, frames, sound), size in described], Clip(96, 64, 22)
    arguments = packed(clip, torch.zeros(0, 96), torch.zeros(0, 32), torch.ones(5), refs, (0.0, 0.0, 1.0, 1.0))
    layout = layout_of(arguments["text_indices"], arguments["video_indices"], arguments["position_ids"])
    assert list(layout.segments) == PackedLayout(5, *clip.video_shape[2:], clip.audio_shape[3], refs=refs).segments
    assert layout.grid == (7, 2, 3)
