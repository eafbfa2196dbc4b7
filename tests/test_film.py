"""Films and their files, with decoders that stand for no VAE. ffprobe and ffmpeg are the second reader."""

import json
import shutil
import subprocess
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, randn

from h3lean import UnsupportedError
from h3lean.bench import synthetic_vae
from h3lean.geometry import Clip
from h3lean.hosts.diffusers.vae_files import load_audio_vae
from h3lean.vae.encodings import ENCODINGS
from h3lean.vae.film import Decoders, Film, Segment
from h3lean.vae.frames import delivery
from h3lean.vae.mp4 import copy_streams
from h3lean.vae.sound import (
    FADE,
    MARGIN,
    SAMPLE_RATE,
    SOUND_WINDOW,
    Soundtrack,
    in_windows,
    samples_in,
    sound_between,
)

needs_ffmpeg = pytest.mark.skipif(not (shutil.which("ffprobe") and shutil.which("ffmpeg")), reason="needs FFmpeg")
COLOUR = torch.tensor([0.8, 0.2, 0.4])
LENGTHS = st.lists(st.integers(1, 4).map(lambda steps: 17 * steps + 5), min_size=2, max_size=40)


def tone(samples, start=0):
    return (0.2 * torch.cos((start + torch.arange(samples, dtype=torch.float64)) * 0.05)).float().expand(2, -1)


def samples_of(frames):
    return 800 * Clip(32, 32, frames).audio_shape[3]


def join(waveforms, lengths, overlap):
    track = Soundtrack()
    parts = [
        track.add(waveform, frames, overlap if index else 0, last=index == len(lengths) - 1)
        for index, (waveform, frames) in enumerate(zip(waveforms, lengths, strict=True))
    ]
    return torch.cat(parts, 1)


def origins(lengths, overlap):
    return [samples_in(sum(lengths[:index]) - index * overlap) for index in range(len(lengths))]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(LENGTHS, st.integers(1, 21))
def test_overlapping_pieces_of_one_sound_join_to_that_sound(lengths, overlap):
    pieces = [tone(samples_of(frames), start) for frames, start in zip(lengths, origins(lengths, overlap), strict=True)]
    joined = join(pieces, lengths, overlap)
    assert joined.shape[1] == samples_in(sum(lengths) - overlap * (len(lengths) - 1))
    assert (joined - tone(joined.shape[1]))[:, :-300].abs().max() < 1e-6  # the last latent may end early


@settings(derandomize=True, deadline=None, max_examples=25)
@given(LENGTHS)
def test_a_cut_stays_in_time_and_does_not_click(lengths):
    joined = join([tone(samples_of(frames)) for frames in lengths], lengths, 0)
    for start in origins(lengths, 0):
        assert torch.equal(joined[:, start + FADE : start + 9000], tone(9000)[:, FADE:])
    assert joined[:, :-300].diff().abs().max() < 1.1 * tone(1000).diff().abs().max()


@pytest.mark.parametrize("samples", [0, 100, 800, 10**5])
@pytest.mark.parametrize("overlap", [0, 5])
def test_sound_of_the_wrong_length_moves_nothing(samples, overlap):
    joined = join([tone(samples), tone(samples), tone(30000)], [22] * 3, overlap)
    assert joined.shape[1] == samples_in(66 - 2 * overlap)
    assert torch.equal(joined[:, origins([22] * 3, overlap)[2] :][:, 10000:20000], tone(20000)[:, 10000:])


@pytest.fixture(scope="module")
def decode_sound():
    vae = load_audio_vae(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO), DEVICE)
    return lambda latent: vae.decoder(vae.dec_in_proj(latent[0].transpose(0, 1))).view(1, 2, -1)


def test_no_sample_depends_on_a_latent_beyond_the_margin(decode_sound):
    latent = randn(1, 32, 2, 2 * MARGIN + 9)
    latent[..., MARGIN + 4] = torch.nan
    reached = decode_sound(latent)[0, 0].view(-1, 800).isnan().any(1).nonzero()
    assert 4 <= reached.min() < 12
    assert reached.max() <= 2 * MARGIN + 4


def test_sound_in_windows_equals_a_whole_decode(decode_sound):
    latent, lengths = randn(1, 32, 2, 405), []
    whole = decode_sound(latent).cpu()
    rounding = 2e-3 if DEVICE.type == "cuda" else 1e-5  # cuDNN convolves in TF32

    def counted(window):
        lengths.append(window.shape[-1])
        return decode_sound(window)

    assert (in_windows(counted, latent) - whole).abs().max() < rounding
    assert lengths == [SOUND_WINDOW] * 3
    assert (sound_between(counted, latent, 221, 243) - whole[..., samples_in(221) :]).abs().max() < rounding
    assert lengths[-1] == 37 + MARGIN


def picture(video, first_frame, sink):
    """A flat colour, and below it a ramp that only deep formats can hold."""
    frames = COLOUR.view(3, 1, 1, 1).repeat(1, Clip.of_latent(*video.shape[2:]).frames, 64, 64)
    frames[:, :, 32:] = torch.linspace(0.5, 0.52, 64)
    with delivery(sink, DEVICE, first_frame) as deliver:
        deliver(frames[None].to(DEVICE), 0, torch.clone)


DECODERS = Decoders(picture, lambda latent: tone(800 * latent.shape[3])[None].clone())


def segment(frames, name="shot", audio=0.0):
    clip = Clip(64, 64, frames)
    sound = None if audio is None else torch.full(clip.audio_shape, audio)
    return Segment.checked(name, lambda: (torch.zeros(clip.video_shape), sound))


def probe(path, *what):
    return json.loads(subprocess.check_output(["ffprobe", "-v", "error", "-of", "json", *what, path]))


def raw(path, dtype, *what):
    data = subprocess.check_output(["ffmpeg", "-v", "error", "-i", path, *what, "-"])
    return torch.frombuffer(bytearray(data), dtype=dtype).float()


@needs_ffmpeg
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    ("format", "codecs", "pixels", "matrix", "tolerance"),
    [
        ("h264", ["h264", "aac"], "yuv420p", "bt709", 3 / 255),
        ("h264", ["h264", "aac"], "yuv420p", "smpte170m", 3 / 255),
        ("h265", ["hevc", "aac"], "yuv420p10le", "bt709", 1.5 / 255),
        ("prores", ["prores", "pcm_s24le"], "yuv422p10le", "bt709", 1.5 / 255),
        ("lossless", ["ffv1", "pcm_s24le"], "gbrp16le", "gbr", 0.51 / 65535),
    ],
)
def test_a_second_reader_agrees(format, codecs, pixels, matrix, tolerance, copied, tmp_path):
    path, film = tmp_path / f"a: 片{ENCODINGS[format].suffix}", Film([segment(22), segment(39), segment(22)], 5)
    assert film.write(path, DECODERS, format, 1, srgb=matrix != "smpte170m") == []
    if copied:
        copy_streams(str(path), path := path.with_stem("copy"), {"workflow": '{"片": 1}'})
        assert {name.lower(): text for name, text in probe(path, "-show_format")["format"]["tags"].items()}[
            "workflow"
        ] == '{"片": 1}'

    video, audio = probe(path, "-show_streams")["streams"]
    assert [video["codec_name"], audio["codec_name"]] == codecs
    assert (video["pix_fmt"], video["r_frame_rate"], audio["sample_rate"]) == (pixels, "24/1", str(SAMPLE_RATE))
    assert (video["color_primaries"], video["color_transfer"]) == ("bt709", "iec61966-2-1")
    assert (video["color_space"], video["color_range"]) == (matrix, "pc" if matrix == "gbr" else "tv")
    assert format != "h265" or video["codec_tag_string"] == "hvc1"
    times = [
        each["pts"] * Fraction(video["time_base"])
        for each in probe(path, "-show_frames", "-select_streams", "v")["frames"]
    ]
    assert times == pytest.approx([index / 24 for index in range(73)], abs=6e-4)  # Matroska counts milliseconds

    frames = raw(path, torch.uint16, "-f", "rawvideo", "-pix_fmt", "rgb48le").view(-1, 64, 64, 3) / 65535
    assert (frames[:, :16] - COLOUR).abs().max() < tolerance
    assert (len(frames[0, 48, :, 1].unique()) > 12) == (format != "h264")
    sound = raw(path, torch.float32, "-f", "f32le").view(-1, 2).T
    assert 0 <= sound.shape[1] - samples_in(73) < (1024 if "aac" in codecs else 1)
    errors = {lag: (sound[:, 2000:20000] - tone(18000, 2000 + lag)).std() for lag in (-1, 0, 1)}
    assert errors[0] == min(errors.values()) < (0.03 if "aac" in codecs else 1e-6)


@needs_ffmpeg
@pytest.mark.parametrize(("audio", "cause"), [(None, "no audio"), (torch.nan, "NaN")])
def test_a_segment_without_usable_sound_is_silent_in_its_place(audio, cause, tmp_path):
    [warning] = Film([segment(22), segment(22, "second", audio), segment(22)]).write(tmp_path / "v.mov", DECODERS)
    assert "second is silent" in warning
    assert cause in warning
    _, middle, end = raw(tmp_path / "v.mov", torch.float32, "-f", "f32le")[::2].tensor_split([29333, 58667])
    assert not middle.any()
    assert (end - tone(29333)[0])[FADE:].abs().max() < 1e-6


def test_a_segment_that_changes_meanwhile_leaves_no_file(tmp_path):
    sizes = iter([2, 4])
    changing = Segment.checked("second", lambda: (torch.zeros(1, 24, next(sizes), 4, 4), None))
    with pytest.raises(UnsupportedError, match="second was replaced"):
        Film([segment(22), changing]).write(tmp_path / "v.mp4", DECODERS)
    assert list(tmp_path.iterdir()) == []
