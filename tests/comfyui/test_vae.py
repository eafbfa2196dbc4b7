"""H3 Lean VAE, the barrier and the decode to a file, on miniature VAEs in real ComfyUI."""

import copy
import gc
import inspect
import itertools
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
import torch
from support import DEVICE, error, frames_of, randn

from benchmarks.probe_nodes.vaes import load_vae
from h3lean import DoesNotFitError, NonFiniteError, UnsupportedError, save_latent
from h3lean.bench import synthetic, synthetic_vae
from h3lean.geometry import Clip
from h3lean.kernels.portable.padding import norm_and_pad_torch

SEVERAL_TILES = (1, 24, 12, 2, 30)  # two windows of three
KERNELS = ["auto", "kitchen", "no_triton"] if DEVICE.type == "cuda" else ["auto"]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    import folder_paths

    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path / "临时 文件"))


def tensors(weights):
    return synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights))


@pytest.fixture(scope="module")
def vae():
    return load_vae(tensors("fp16"), dtype=torch.float32)


@pytest.fixture(scope="module")
def audio_vae():
    return load_vae(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO))


def lean(vae, **options):
    from h3lean.hosts.comfyui.nodes.decoding import H3LeanVAE

    return H3LeanVAE.execute(vae, **{"device": "default", **options})[0]


def latent(clip, batch=1):
    from comfy.nested_tensor import NestedTensor

    return {"samples": NestedTensor([randn(batch, *shape[1:]).cpu() for shape in (clip.video_shape, clip.audio_shape)])}


def to_file(samples, vae, audio_vae=None, **options):
    from h3lean.hosts.comfyui.nodes.decoding import H3LeanDecodeVideo

    return H3LeanDecodeVideo.execute(samples, vae, audio_vae, **options)[0]


def last_frames(samples, vae, audio_vae=None, frames=1):
    from h3lean.hosts.comfyui.nodes.films import H3LeanLastFrames

    return H3LeanLastFrames.execute(samples, vae, audio_vae, frames).result


def host_has(name):
    """What later releases added to the VAE."""
    from comfy.ldm.minimax import vae

    return hasattr(vae, name) or hasattr(vae.MiniMaxH3VideoVAE, name)


def stock_batches():
    """Of one window of `SEVERAL_TILES`."""
    return [3] if host_has("_decode_tile_row") else [1, 1, 1]


def fail_at(monkeypatch, module, calls, failure=torch.OutOfMemoryError):
    """Fail those calls of a layer that every path runs, and list the batch sizes that it saw."""
    sizes, original = [], type(module).forward

    def forward(self, x, *args, **kwargs):
        if self is module:
            sizes.append(len(x))
            if len(sizes) in calls:
                raise failure
        return original(self, x, *args, **kwargs)

    monkeypatch.setattr(type(module), "forward", forward)
    return sizes


@pytest.mark.parametrize(
    "shape", [SEVERAL_TILES, (1, 24, 1, 18, 20), (1, 24, 2, 2, 2), (2, 24, 7, 4, 2), (1, 24, 9, 1, 3)], ids=str
)
def test_frames_equal_stock_at_any_size(vae, shape):
    actual, expected = lean(vae).decode(randn(*shape)), vae.decode(randn(*shape))
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < 1e-3
    assert error(actual, expected) < 1e-4


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("weights", ["fp16", "int8"])
def test_error_is_no_larger_than_stock(weights, kernels, caplog):
    stored, z = tensors(weights), randn(1, 24, 7, 4, 18)
    exact = load_vae(synthetic.in_float32(stored), dtype=torch.float32).decode(z)
    stock = load_vae(synthetic.as_stored(stored), dtype=torch.float16)
    with caplog.at_level("INFO"):
        assert error(lean(stock, kernels=kernels).decode(z), exact) < 1.05 * error(stock.decode(z), exact)
    hopper = DEVICE.type == "cuda" and torch.cuda.get_device_capability() == (9, 0) and kernels == "auto"
    usual = "the host's own code" if host_has("_decode_tile_row") else "library kernels"
    assert ("Hopper kernels" if hopper else usual) in caplog.text


@pytest.mark.usefixtures("whole_windows")
def test_the_original_is_unchanged_and_copies_stay_lean(vae, monkeypatch):
    modules = [vae, *vae.first_stage_model.modules()]
    before = [dict(vars(each)) for each in modules]
    sizes = fail_at(monkeypatch, vae.first_stage_model.decoder.norm_out, ())
    copy.copy(lean(lean(vae))).decode_tiled(randn(*SEVERAL_TILES), tile_x=4, tile_y=4)
    assert sizes == [3, 3]
    assert all(
        set(vars(each)) & {"forward", "decode", "_adaptive_decode"} <= set(was)
        for each, was in zip(modules, before, strict=True)
    )
    vae.decode(randn(*SEVERAL_TILES))
    assert sizes[2:] == 2 * stock_batches()


def test_a_window_is_freed_before_the_next_is_decoded(vae, monkeypatch):
    kind, storages, alive = type(vae.first_stage_model), [], []
    original = kind.tiled_decode

    def watched(*args):
        alive.extend(each() is not None for each in storages)
        window = original(*args)
        storages.append(weakref.ref(window.untyped_storage()))
        return window

    monkeypatch.setattr(kind, "tiled_decode", watched)
    lean(vae).decode(randn(1, 24, 17, 2, 18))
    assert len(storages) == 6
    assert not any(alive)


def test_a_clone_stays_lean(vae):
    original = lean(vae, kernels="no_triton")
    clone = original.clone()
    assert (type(clone), clone.kernels) == (type(original), "no_triton")
    assert clone.patcher is not vae.patcher
    assert clone.patcher.model is vae.first_stage_model


@pytest.mark.parametrize(
    ("calls", "sizes"),
    [({1}, [3, 3, 3]), ({2}, [3, 3, 3]), ({2, 3}, [3, 3, 3, 1, 1, 1]), ({1, 2, 4}, [3, 3] + [1] * 8)],
)
@pytest.mark.parametrize("weights", ["fp16", "int8"])
@pytest.mark.usefixtures("whole_windows")
def test_out_of_memory_goes_on_from_the_failed_window(weights, calls, sizes, monkeypatch):
    vae = lean(load_vae(synthetic.as_stored(tensors(weights)), dtype=torch.float16))
    expected = vae.decode(randn(*SEVERAL_TILES))
    seen = fail_at(monkeypatch, vae.first_stage_model.decoder.norm_out, calls)
    assert torch.equal(vae.decode(randn(*SEVERAL_TILES)), expected)
    assert seen == sizes


@pytest.mark.parametrize("method", ["blend", "_finalize_pixels"])
def test_out_of_memory_between_windows_repeats_no_frame(vae, method, monkeypatch):
    samples = latent(Clip(32, 32, 56))
    expected = frames_of(to_file(samples, vae, crf=0).get_stream_source())
    kind, calls = type(vae.first_stage_model), itertools.count(1)
    original = getattr(kind, method)

    def failing(*args, **kwargs):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return original(*args, **kwargs)

    monkeypatch.setattr(kind, method, failing)
    assert torch.equal(frames_of(to_file(samples, vae, crf=0).get_stream_source()), expected)


@pytest.mark.usefixtures("whole_windows")
def test_a_decode_that_cannot_fit_says_so_and_keeps_the_latent(vae, monkeypatch, tmp_path):
    sizes = fail_at(monkeypatch, vae.first_stage_model.decoder.norm_out, range(100))
    with pytest.raises(Exception, match="even with all weights evicted"):
        lean(vae).decode(randn(*SEVERAL_TILES))
    assert sizes == [3, 3, 1, 1]
    assert len([path for path in (tmp_path / "output").rglob("*") if path.is_file()]) == 1


def test_a_failed_audio_decode_or_nan_frames_keep_the_whole_latent(vae, audio_vae, monkeypatch):
    from comfy_extras.nodes_audio import vae_decode_audio

    fail_at(monkeypatch, audio_vae.first_stage_model.decoder, range(100))
    with pytest.raises(DoesNotFitError, match="The latent is saved"):
        vae_decode_audio(lean(audio_vae), latent(Clip(32, 32, 5)))
    with (
        vae.first_stage_model.decoder.proj_out.register_forward_hook(lambda _, __, y: y * torch.nan),
        pytest.raises(NonFiniteError, match=r"(?s)produced NaN.*The latent is saved"),
    ):
        to_file(latent(Clip(32, 32, 5)), vae)


def test_no_dropped_model_vanishes_during_a_decode_or_outlives_it(vae):
    import comfy.model_management as management
    from comfy.model_patcher import ModelPatcher

    others = [ModelPatcher(torch.nn.Linear(1, 1), vae.device, torch.device("cpu"))]
    management.load_models_gpu(others)
    dropped, alive = weakref.ref(others[0]), []

    def drop(*_):
        others.clear()
        gc.collect()
        alive.append(dropped() is not None)

    with vae.first_stage_model.decoder.norm_out.register_forward_hook(drop):
        lean(vae).decode(randn(1, 24, 2, 2, 2))
    assert alive == [True]
    assert dropped() is None


def test_an_unknown_decoder_is_still_recovered(vae, monkeypatch):
    decoder, z = vae.first_stage_model.decoder, randn(*SEVERAL_TILES)
    expected = vae.decode(z)
    sizes = fail_at(monkeypatch, decoder.norm_out, {len(stock_batches()) + 1})
    with decoder.register_forward_hook(lambda *_: None):
        assert torch.equal(lean(vae).decode(z), expected)
    assert sizes == [*stock_batches(), stock_batches()[0], *stock_batches()]


def test_a_patched_block_or_layer_still_counts(vae):
    first, second = vae.first_stage_model.decoder.transformer_blocks
    z = randn(1, 24, 2, 2, 2)
    with first.register_forward_hook(lambda _, __, y: y * 2), second.ff.w2.register_forward_hook(lambda _, __, y: -y):
        assert error(lean(vae).decode(z), vae.decode(z)) < 1e-4


def test_blocks_that_the_host_fuses_itself_are_left_to_it(vae, monkeypatch, caplog):
    from comfy.ldm.minimax.vae import FeedForward

    later = inspect.signature(lambda self, x, pre_norm, residual, residual_scale: None)
    monkeypatch.setattr(FeedForward.forward, "__signature__", later, raising=False)
    z = randn(1, 24, 2, 2, 18)
    with caplog.at_level("INFO"):
        assert error(lean(vae).decode(z), vae.decode(z)) < 1e-4
    assert "2 blocks through the host's own code" in caplog.text


def test_encoding_is_recovered(vae, monkeypatch):
    pixels = randn(18, 32, 272, 3).sigmoid().cpu()
    expected = lean(vae).encode(pixels)
    assert error(expected, vae.encode(pixels)) < 2e-3
    sizes = fail_at(monkeypatch, vae.first_stage_model.quant_conv, {4})
    assert torch.equal(lean(vae).encode(pixels), expected)
    assert len(sizes) == 6


@pytest.mark.parametrize("frames", [1, 5])
def test_the_fused_encoder_equals_stock(vae, frames, monkeypatch):
    from h3lean.hosts.comfyui.decoding import encoder

    # The interpreter is too slow for a whole encoder, so on the CPU the kernel's twin stands in.
    calls, kernel = [], encoder.norm_and_pad if DEVICE.type == "cuda" else norm_and_pad_torch
    monkeypatch.setattr(encoder, "norm_and_pad", lambda *args: calls.append(1) or kernel(*args))
    monkeypatch.setattr(encoder.Platform, "why_no_triton_encoder", lambda _: None)
    pixels = randn(frames, 32, 64, 3).sigmoid().cpu()
    assert error(lean(vae).encode(pixels), vae.encode(pixels)) < 2e-3
    assert len(calls) == (0 if host_has("_fused_norm_pad") else 16)


def test_the_fused_encoder_keeps_the_hosts_workaround_for_cudnn(monkeypatch):
    import comfy.ops

    from h3lean.hosts.comfyui.decoding import encoder

    calls = []

    def cudnn(x, weight, padding, stride, *_, **__):
        calls.append(weight.shape)
        return torch.conv3d(x.float(), weight.float(), None, stride, padding).half()

    monkeypatch.setattr(comfy.ops, "NVIDIA_MEMORY_CONV_BUG_WORKAROUND", True)
    monkeypatch.setattr(torch, "cudnn_convolution", cudnn)
    monkeypatch.setattr(encoder, "norm_and_pad", norm_and_pad_torch)
    monkeypatch.setattr(encoder.Platform, "why_no_triton_encoder", lambda _: None)
    vae, pixels = load_vae(tensors("fp16"), dtype=torch.float16), randn(1, 32, 32, 3).sigmoid().cpu()
    expected, stock_calls = vae.encode(pixels), sorted(calls)
    calls.clear()
    assert error(lean(vae).encode(pixels), expected) < 1e-2
    assert sorted(calls) == stock_calls != []


def test_audio_is_recovered(audio_vae, monkeypatch):
    z = randn(1, 32, 2, 8)
    sound = audio_vae.decode(z)
    fail_at(monkeypatch, audio_vae.first_stage_model.decoder, {1})
    fail_at(monkeypatch, audio_vae.first_stage_model.encoder, {1})
    assert error(lean(audio_vae).decode(z), sound) < 1e-3
    assert error(lean(audio_vae).encode(sound), audio_vae.encode(sound)) < 1e-3


def test_the_wrong_kind_is_named(vae, audio_vae):
    samples = latent(Clip(32, 32, 5))
    video, audio = samples["samples"].unbind()
    other = SimpleNamespace(first_stage_model=torch.nn.Identity(), latent_channels=4, latent_dim=2)
    other.throw_exception_if_invalid = lambda: None
    for message, call in {
        "video VAE was given H3's audio latent": lambda: lean(vae).decode(audio),
        "audio VAE was given H3's video latent": lambda: lean(audio_vae).decode(video),
        r"no H3 latent: it is \[1, 4, 8, 8\]": lambda: to_file({"samples": torch.zeros(1, 4, 8, 8)}, vae),
        "input vae needs H3's video VAE": lambda: to_file(samples, audio_vae),
        "input audio_vae needs H3's audio VAE": lambda: to_file(samples, vae, vae),
        "audio VAE cannot encode": lambda: lean(audio_vae).encode(torch.zeros(1, 32, 32, 3)),
        "this is a Identity": lambda: lean(other),
        "no such card": lambda: lean(vae, device="gpu:9"),
    }.items():
        with pytest.raises(UnsupportedError, match=message):
            call()
    with pytest.raises(NonFiniteError):
        lean(vae).decode(video * torch.nan)


def test_the_only_card_can_be_named(vae):
    assert lean(vae, device="gpu:0").patcher is vae.patcher


def test_frames_that_exceed_system_ram_are_refused_first(vae, monkeypatch):
    import psutil

    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=2**30))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=2**30))
    with pytest.raises(DoesNotFitError, match=r"need 4.2 GiB of system RAM.*only 2.0 GiB.*H3 Lean Decode Video"):
        lean(vae).decode(torch.zeros(Clip(1344, 768, 362).video_shape))


def test_swap_that_windows_cannot_report_refuses_nothing(vae, monkeypatch):
    import psutil

    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1000))
    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    assert lean(vae).decode(randn(1, 24, 2, 2, 2)).shape == (1, 5, 32, 32, 3)


@pytest.mark.parametrize("clip", [Clip(288, 64, 39), Clip(32, 32, 5)], ids=str)
def test_the_file_matches_the_stock_nodes(vae, audio_vae, clip, tmp_path):
    from comfy_api.latest import InputImpl, Types
    from comfy_extras.nodes_audio import vae_decode_audio

    samples = latent(clip)
    components = Types.VideoComponents(
        vae.decode(samples["samples"].unbind()[0])[0], 24, vae_decode_audio(audio_vae, samples)
    )
    InputImpl.VideoFromComponents(components).save_to(str(tmp_path / "stock.mp4"), crf=0)
    video = to_file(samples, vae, audio_vae, crf=0)
    video.save_to(str(tmp_path / "lean.mp4"))

    stock, ours = (InputImpl.VideoFromFile(str(tmp_path / name)).get_components() for name in ("stock.mp4", "lean.mp4"))
    assert (len(ours.images), ours.frame_rate) == (clip.frames, 24)
    assert error(ours.images, stock.images) < 2e-3
    heard = min(each.audio["waveform"].shape[2] for each in (stock, ours)) - 2048
    assert error(ours.audio["waveform"][..., :heard], stock.audio["waveform"][..., :heard]) < 0.05
    assert packets(tmp_path / "lean.mp4") == packets(video.get_stream_source())


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0)]


def test_stills_batches_and_latents_without_audio(vae, audio_vae):
    assert len(frames_of(to_file({"samples": randn(1, 24, 1, 2, 2)}, vae, audio_vae).get_stream_source())) == 1
    assert to_file(latent(Clip(32, 32, 5)), vae).get_components().audio is None
    both = to_file(latent(Clip(32, 32, 22), batch=2), vae, audio_vae).get_components()
    assert len(both.images) == 44
    assert both.audio["waveform"].shape[2] == pytest.approx(44 / 24 * 32000, abs=1024)


def test_a_soundtrack_of_nan_leaves_a_silent_video(vae, audio_vae, caplog):
    samples = latent(Clip(32, 32, 22))
    expected = frames_of(to_file(samples, vae).get_stream_source())
    samples["samples"].unbind()[1][0, 0, 0, 3] = torch.nan
    video = to_file(samples, vae, audio_vae)
    assert torch.equal(frames_of(video.get_stream_source()), expected)
    assert not video.get_components().audio["waveform"].any()
    assert "silent, because its audio latent holds NaN" in caplog.text


def test_a_pair_may_come_as_a_list(vae, audio_vae):
    samples = latent(Clip(32, 32, 5))
    as_list = {"samples": list(samples["samples"].unbind())}
    files = to_file(as_list, vae, audio_vae, format="lossless"), to_file(samples, vae, format="lossless")
    assert torch.equal(*(frames_of(each.get_stream_source()) for each in files))
    assert torch.equal(last_frames(as_list, vae, audio_vae)[0], last_frames(samples, vae)[0])


def test_a_temporary_file_lasts_while_any_video_names_it(vae):
    trimmed = to_file(latent(Clip(32, 32, 22)), vae).as_trimmed(0, 0.5)
    gc.collect()
    path = Path(str(trimmed.get_stream_source()))
    assert len(frames_of(path)) == 22
    del trimmed
    assert not path.exists()


def test_the_nodes_offer_every_format():
    from h3lean.hosts.comfyui.nodes.decoding import encoding_inputs
    from h3lean.vae.encodings import ENCODINGS

    assert encoding_inputs()[1].options == list(ENCODINGS)


def test_only_our_videos_are_saved_as_they_are(vae):
    from h3lean.hosts.comfyui.decoding.saving import save_video

    with pytest.raises(UnsupportedError, match="Use Save Video"):
        save_video(to_file(latent(Clip(32, 32, 22)), vae).as_trimmed(0, 0.5), "video/H3", None, None)


@pytest.mark.parametrize("latents", [1, 2, 7, 9, 17, 21])
def test_the_last_frames_are_a_whole_decodes_from_few_windows(vae, latents, monkeypatch):
    z = randn(2, 24, latents, 2, 2).cpu()
    whole = lean(vae).decode(z)[-1]
    assert error(whole, vae.decode(z)[-1]) < 1e-4
    for frames in {min(each, len(whole)) for each in (1, 5, 17, 18, 22, 35, 99)}:
        images, audio = last_frames({"samples": z}, vae, frames=frames)
        assert torch.equal(images, whole[-frames:])
        assert audio is None
    windows = fail_at(monkeypatch, vae.first_stage_model.decoder.norm_out, ())
    last_frames({"samples": z}, vae)
    assert len(windows) == 1
    with pytest.raises(UnsupportedError, match=f"has only {len(whole)}"):
        last_frames({"samples": z}, vae, frames=len(whole) + 1)


def test_the_last_sound_lies_under_its_frames(vae, audio_vae):
    samples = latent(Clip(32, 32, 56))  # whose sound ends 267 samples early
    audio = last_frames(samples, vae, audio_vae, 5)[1]
    whole = audio_vae.decode(samples["samples"].unbind()[1]).movedim(-1, 1)
    assert (audio["sample_rate"], audio["waveform"].shape) == (32000, (1, 2, 6667))
    assert error(audio["waveform"][..., :-267], whole[..., 68000:]) < 1e-3


def test_long_sound_is_decoded_in_windows(audio_vae):
    z, lengths = randn(1, 32, 2, 300), []
    expected = audio_vae.decode(z)
    with audio_vae.first_stage_model.decoder.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[2])):
        assert error(lean(audio_vae).decode(z), expected) < (1e-3 if DEVICE.type == "cuda" else 1e-5)
    assert lengths == [256, 256]


def test_a_long_latent_never_goes_to_the_card_whole(vae, monkeypatch):
    samples, lengths, to = latent(Clip(32, 32, 56)), [], torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, *args, **kwargs: lengths.append(x.shape[1:3]) or to(x, *args, **kwargs)
    )
    to_file(samples, vae)
    assert (24, 7) in lengths
    assert (24, 17) not in lengths


def test_a_variant_that_cannot_stream_still_gives_a_file(vae, monkeypatch):
    samples = latent(Clip(32, 32, 22))
    expected = frames_of(to_file(samples, vae, crf=0).get_stream_source())
    monkeypatch.setattr(type(vae.first_stage_model), "comfy_has_chunked_io", False)
    assert torch.equal(frames_of(to_file(samples, vae, crf=0).get_stream_source()), expected)


def test_a_tiny_vae_that_overshoots_is_clipped_as_by_save_video():
    import comfy.sd
    from comfy.taesd.taehv import TAEHV

    stored = {name: torch.zeros_like(value) for name, value in TAEHV(24).state_dict().items()}
    biases = stored["decoder.22.bias"].view(3, -1)
    biases[0], biases[1:] = 1.1, -0.1
    tiny = comfy.sd.VAE(sd=stored, dtype=torch.float32)
    with av.open(to_file(latent(Clip(32, 32, 5)), tiny).get_stream_source()) as container:
        picture = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert picture.mean((0, 1)) == pytest.approx([255, 0, 0], abs=4)


def test_progress_is_shown_and_a_cancel_leaves_no_file(vae, monkeypatch, tmp_path):
    import comfy.model_management
    import comfy.utils

    shown = []

    def show(value, total, *_, **__):
        shown.append((value, total))
        comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", show)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        to_file(latent(Clip(32, 32, 56)), vae)
    assert shown == [(17, 56)]
    assert not [path for path in Path(tmp_path).rglob("*") if path.is_file()]


@pytest.mark.parametrize("cancel", [True, False])
def test_a_film_that_stops_midway_leaves_only_its_segments(vae, audio_vae, cancel, monkeypatch, tmp_path):
    from comfy.model_management import InterruptProcessingException

    from h3lean.hosts.comfyui.nodes.films import H3LeanDecodeSegments

    streams = latent(Clip(32, 32, 22))["samples"].unbind()
    paths = [save_latent(tmp_path / "output" / f"film_000{each}.h3latent", *streams, segment=each) for each in (1, 2)]
    before, failure = {path: path.read_bytes() for path in paths}, InterruptProcessingException if cancel else OSError
    fail_at(monkeypatch, vae.first_stage_model.decoder.norm_out, {2}, failure)
    with pytest.raises(failure):
        H3LeanDecodeSegments.execute(vae, "film", audio_vae=audio_vae)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_the_barrier_passes_the_latent_and_frees_weights(vae):
    from h3lean.hosts.comfyui.nodes.decoding import H3LeanBarrier

    samples, z = latent(Clip(32, 32, 5)), randn(1, 24, 2, 2, 2)
    expected = vae.decode(z)
    output = H3LeanBarrier.execute(samples)
    assert output[0] is samples
    assert ("of MiniMaxH3VideoVAE" if DEVICE.type == "cuda" else "no weights") in output.ui.as_dict()["text"][0]
    assert DEVICE.type == "cpu" or vae.patcher.loaded_size() < vae.patcher.model_size() / 100
    assert torch.equal(vae.decode(z), expected)


def test_a_dropped_vae_leaves_nothing_for_our_next_load_to_fail_on(vae):
    """A VAE refers to itself, and on Python 3.15 the host then keeps a dead entry for it."""
    import comfy.model_management as management

    small = randn(1, 24, 2, 2, 2).cpu()
    load_vae(tensors("fp16"), dtype=torch.float32).decode(small)
    gc.collect()
    lean(vae).decode(small)
    assert None not in management.loaded_models()
