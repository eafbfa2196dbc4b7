"""The lean decode in diffusers, and the MP4 writer."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, error, frames_of, randn

import h3lean
from h3lean.bench import synthetic, synthetic_vae
from h3lean.bench.measure import StepMeter
from h3lean.hosts.diffusers.vae_files import load_audio_vae, load_video_vae
from h3lean.hosts.diffusers.video import PIXEL_MEAN, PIXEL_STD, decode_to_file
from h3lean.hosts.diffusers.windows import joined
from h3lean.plan import Room
from h3lean.units import GIB
from h3lean.vae.frames import delivery
from h3lean.vae.mp4 import SAMPLE_RATE, mp4_file
from h3lean.vae.needs import PEAKS, UNLIMITED, Allowance, window_needs


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def tensors(weights="fp16"):
    return synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights))


def load(weights="fp16", dtype=torch.float32):
    return load_video_vae(tensors(weights), DEVICE, dtype)


@pytest.mark.parametrize("shape", [(1, 24, 12, 2, 30), (2, 24, 7, 18, 2), (1, 24, 9, 2, 2)], ids=str)
def test_the_decode_equals_stock(shape):
    vae, z = h3lean.optimize(load()), randn(*shape)
    assert error(vae.decode(z).sample, load().decode(z).sample) < 1e-4
    assert "library kernels" in vae.h3lean.report


@pytest.mark.parametrize("latents", range(3, 19))
def test_windows_are_joined_as_by_stock_at_any_length(latents):
    vae, z = load(), randn(1, 24, latents, 2, 2)
    assert torch.equal(joined(vae, z), vae.decode(z).sample)


@pytest.mark.parametrize(("latents", "frames"), [(1, 1), (2, 5)])
def test_clips_too_short_for_stock_decode_as_if_their_last_latent_went_on(latents, frames):
    z = randn(1, 24, latents, 2, 2)
    longer = torch.cat([z, *[z[:, :, -1:]] * (7 - latents)], dim=2)
    assert error(h3lean.optimize(load()).decode(z).sample, load().decode(longer).sample[:, :, :frames]) < 1e-4


def test_a_vae_with_other_windows_keeps_the_hosts_loop():
    stock, z = load(), randn(1, 24, 13, 2, 2)
    other = type(stock).from_config(stock.config, token_drop=2).to(DEVICE).eval()
    other.load_state_dict(stock.state_dict())
    expected = other.decode(z).sample
    assert error(h3lean.optimize(other).decode(z).sample, expected) < 1e-4


def test_earlier_windows_are_not_kept():
    z, meters = randn(1, 24, 17, 2, 30), (StepMeter(DEVICE), StepMeter(DEVICE))
    for meter, vae in zip(meters, (load(), h3lean.optimize(load())), strict=True):
        vae.decode(z)
        meter(vae.decode, z)
    # In diffusers' own loop they are equal. On a GPU the count includes the allocator's rounding.
    assert meters[1].peak_bytes < (0.9 if DEVICE.type == "cuda" else 0.85) * meters[0].peak_bytes


@pytest.mark.parametrize("weights", ["fp16", "int8"])
def test_error_is_no_larger_than_stock(weights):
    z = randn(1, 24, 7, 4, 18)
    exact = load_video_vae(synthetic.in_float32(tensors(weights)), DEVICE, torch.float32).decode(z).sample
    stock, lean = (
        vae.decode(z).sample for vae in (load(weights, torch.float16), h3lean.optimize(load(weights, torch.float16)))
    )
    assert error(lean, exact) < 1.05 * error(stock, exact)


@pytest.mark.usefixtures("whole_windows")
def test_out_of_memory_is_survived_and_autocast_is_honoured():
    vae, z, sizes = h3lean.optimize(load()), randn(1, 24, 7, 2, 30), []

    def exhaust(_, args):
        sizes.append(len(args[0]))
        if len(args[0]) > 1:
            raise torch.OutOfMemoryError

    vae.decoder.norm_out.register_forward_pre_hook(exhaust)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert error(vae.decode(z).sample, load().decode(z).sample) < 0.02
    assert sizes == [3, 3, 1, 1, 1]


def test_settings_of_the_transformer_are_refused():
    with pytest.raises(h3lean.UnsupportedError, match="only `kernels`"):
        h3lean.optimize(load(), attention="int8")


@pytest.mark.parametrize(("latents", "frames"), [(1, 1), (2, 5), (7, 22), (9, 30), (12, 39)])
def test_the_file_holds_the_decoded_frames(latents, frames, tmp_path, monkeypatch):
    vae, z, written = load(), randn(1, 24, latents, 2, 2), []
    audio_vae = load_audio_vae(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO), DEVICE)
    write = h3lean.vae.mp4.Mp4Sink.write
    monkeypatch.setattr(h3lean.vae.mp4.Mp4Sink, "write", lambda *args: (written.append(args[1].clone()), write(*args)))
    assert decode_to_file(vae, audio_vae, z, randn(1, 32, 2, 8), tmp_path / "a: 视频.mp4") == frames
    assert frames_of(tmp_path / "a: 视频.mp4").shape == (frames, 32, 32, 3)
    if latents >= 7:
        mean, std = (
            torch.tensor(vae.config[f"latents_{name}"], device=DEVICE).view(-1, 1, 1, 1) for name in ("mean", "std")
        )
        raw = vae.decode(z * std + mean).sample[0].movedim(0, -1)
        expected = (raw * raw.new_tensor(PIXEL_STD) + raw.new_tensor(PIXEL_MEAN)).clamp(0, 1) * 255
        assert (torch.stack(written) - expected.cpu()).abs().max() < 1.1


@pytest.mark.parametrize("srgb", [False, True])
def test_colours_and_a_click_survive_in_time(srgb, tmp_path):
    frames, sound = torch.zeros(3, 51, 32, 32, device=DEVICE), torch.zeros(2, 51 * SAMPLE_RATE // 24)
    frames[:, 36:] = frames.new_tensor([0.8, 0.2, 0.4]).view(3, 1, 1, 1)
    sound[:, 36 * SAMPLE_RATE // 24] = 1
    with mp4_file(tmp_path / "v.mp4", 32, 32, sound, srgb=srgb) as sink, delivery(sink, DEVICE) as deliver:
        for start in (0, 17, 0, 17, 34):
            deliver(frames[None, :, start : start + 17], start, torch.clone)
    assert (frames_of(tmp_path / "v.mp4") - frames.movedim(0, -1).cpu() * 255).abs().max() < 5
    with av.open(str(tmp_path / "v.mp4")) as container:
        assert (container.streams.video[0].codec_context.colorspace == 1) == srgb
        loudest = max(container.decode(audio=0), key=lambda frame: frame.to_ndarray().max())
        assert loudest.time + loudest.to_ndarray()[0].argmax() / SAMPLE_RATE == pytest.approx(1.5, abs=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("limit", [1000, 400_000])
def test_a_full_disk_is_an_error_and_leaves_the_old_file(limit, tmp_path):
    (tmp_path / "v.mp4").write_bytes(b"old")
    script = f"""
import pathlib, resource, sys, torch
from h3lean.vae.frames import delivery
from h3lean.vae.mp4 import mp4_file
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
with mp4_file(pathlib.Path(sys.argv[1]), 128, 128, None, 0) as sink, delivery(sink, torch.device("cpu")) as deliver:
    deliver(torch.rand(1, 3, 30, 128, 128), 0, torch.clone)
"""
    command = [sys.executable, "-B", "-c", script, tmp_path / "v.mp4"]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@given(
    st.integers(1, 136),
    st.integers(1, 136),
    st.integers(0, 40 * GIB),
    st.integers(0, 10 * GIB),
    st.sampled_from(list(PEAKS)),
    st.sampled_from([Allowance(), Allowance(0, 56), Allowance(20, 34, 56, 3), UNLIMITED]),
)
def test_a_batch_fits_whenever_one_tile_does(height, width, free, weights, code, allowance):
    needs = window_needs(16 * height, 16 * width, 2, 2048, code, allowance)
    batch = needs.batch(Room(free, weights))
    assert 1 <= batch <= needs.tiles
    assert batch == 1 or needs.fixed_bytes + batch * needs.tile_bytes <= free


@pytest.mark.parametrize(
    ("size", "code", "free_gib", "batch"),
    [
        ((768, 1344), "fused", 80, 7),
        ((480, 864), "fused", 80, 3),
        ((768, 1344), "host", 80, 2),
        ((768, 1344), "library", 4.5, 20),
    ],
)
def test_spare_memory_is_left_alone_unless_weights_stream(size, code, free_gib, batch):
    needs = window_needs(*size, 2, 2048, code, Allowance(frames=23))
    assert needs.batch(Room(int(free_gib * GIB), 5 * GIB)) == batch
