"""Joining, continuing and saving in a real server."""

import json

import av
import pytest
import torch
from support import frames_of, randn

import h3lean
from benchmarks.comfy_server import Graph, serve, write_model
from h3lean.bench import synthetic_vae
from h3lean.geometry import Clip


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base = tmp_path_factory.mktemp("films")
    write_model(base, "vae", "video", synthetic_vae.video_vae(synthetic_vae.MINIATURE))
    write_model(base, "vae", "audio", synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO))
    return base


@pytest.fixture(scope="module")
def server(comfyui, base):
    with serve(comfyui, base) as server:
        yield server


def store(base, prefix, segment, frames, width=32):
    clip, path = Clip(width, 32, frames), base / "output" / f"{prefix}_{segment:04}.h3latent"
    streams = (randn(*shape, seed=segment + frames) for shape in (clip.video_shape, clip.audio_shape))
    return h3lean.save_latent(path, *streams, segment=segment)


def vaes(graph):
    names = {"vae": "video", "audio_vae": "audio"}
    return {name: graph.add("ProbeVAELoader", name, vae_name=f"{file}.safetensors") for name, file in names.items()}


def film(prefix, graph=None, **widgets):
    graph = graph or Graph()
    widgets = {"filename_prefix": prefix, "overlap_frames": 0, **widgets}
    video = graph.add("H3LeanDecodeSegments", "film", **vaes(graph), **widgets)
    graph.add("H3LeanSaveVideo", "save", video=video, filename_prefix="video/片 %width% %date:yyyy%")
    return graph


def single(prefix, segment, saver="H3LeanSaveVideo", to="video/single", **widgets):
    graph = Graph()
    samples = graph.add("H3LeanLoadLatent", filename_prefix=prefix, segment_index=segment, expected_frames=0)
    video = graph.add("H3LeanDecodeVideo", "decode", samples=samples, **vaes(graph), **widgets)
    if saver == "SaveVideo":
        video = graph.add("Video Slice", video=video, start_time=0.0, duration=0.5, strict_duration=False)
    graph.add(
        saver,
        "save",
        video=video,
        filename_prefix=to,
        **{"format": "auto", "codec": "auto"} if saver == "SaveVideo" else {},
    )
    return graph


def saved(server, graph):
    outputs = server.run(graph)
    assert "failed" not in outputs, outputs
    [file] = outputs["save"]["images"]
    return server.log.parent / "output" / file["subfolder"] / file["filename"]


def temporary(base):
    return set((base / "temp").glob("h3lean_*"))


def test_a_film_is_its_segments_without_what_they_repeat(server, base):
    for segment, frames in enumerate((22, 56, 39), 1):
        store(base, "a", segment, frames)
    first, *later = (frames_of(saved(server, single("a", each, format="lossless"))) for each in (1, 2, 3))
    path = saved(server, film("a", overlap_frames=22, format="lossless"))
    assert path.name.startswith("片 32 20")
    assert torch.equal(frames_of(path), torch.cat([first, *(each[22:] for each in later)]))
    part = saved(server, film(" a ", first_segment=2, last_segment=2, format="lossless"))
    assert torch.equal(frames_of(part), later[0])


@pytest.mark.parametrize(
    ("format", "suffix", "codec"),
    [("h264", ".mp4", "h264"), ("h265", ".mp4", "hevc"), ("prores", ".mov", "prores"), ("lossless", ".mkv", "ffv1")],
)
def test_each_format_reaches_the_output_folder_with_one_encode(server, base, format, suffix, codec):
    store(base, format, 1, 5)
    before = temporary(base)
    path = saved(server, single(format, 1, format=format))
    [decoded] = temporary(base) - before
    with av.open(str(path)) as output, av.open(str(decoded)) as source:
        assert (path.suffix, output.streams.video[0].codec_context.name) == (suffix, codec)
        for stream in (0, 1):
            output.seek(-(10**6)), source.seek(-(10**6))
            assert [bytes(each) for each in output.demux(stream)] == [bytes(each) for each in source.demux(stream)]
        prompt = {name.lower(): text for name, text in output.metadata.items()}["prompt"]
        assert json.loads(prompt)["decode"]["inputs"]["format"] == format


def test_what_is_wrong_is_named_before_the_decode(server, base):
    for segment, width in ((1, 32), (2, 64), (5, 32), (6, 32)):
        damaged = store(base, "b", segment, 5, width)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    decodes = server.log.read_text(encoding="utf-8").count("decoding tiles")
    for message, graph in {
        "lacks segment 3, 4": film("b"),
        "lacks segment 7 to 9": film("b", first_segment=5, last_segment=9),
        "Segment 2 is 64x32, but Segment 1 is 32x32": film("b", last_segment=2),
        "b_0006.h3latent cannot be loaded": film("b", first_segment=5),
        "before first_segment": film("b", first_segment=2, last_segment=1),
        "No segment is saved": film("nothing"),
        "outside the output folder": film("../b"),
    }.items():
        assert message in server.run(graph)["failed"]
    assert server.log.read_text(encoding="utf-8").count("decoding tiles") == decodes


def test_a_film_waits_for_its_segments_and_is_made_once(server, base):
    def shots(*lengths):
        graph = Graph()
        for segment, frames in enumerate(lengths, 1):
            samples = graph.empty(Clip(32, 32, frames))
            for _ in range(4):  # further from an output than the film is, so that ComfyUI would take the film first
                samples = graph.add("H3LeanBarrier", av_latent=samples)
            graph.add("H3LeanSaveLatent", samples=samples, filename_prefix="c", segment_index=segment)
        return film("c", graph)

    path = saved(server, shots(5, 22))
    assert len(frames_of(path)) == 27
    assert saved(server, shots(5, 22)) == path
    assert len(frames_of(saved(server, shots(22, 22)))) == 44
    store(base, "c", 3, 5)
    assert len(frames_of(saved(server, shots(22, 22)))) == 49
    store(base, "c", 3, 22)
    assert len(frames_of(saved(server, shots(22, 22)))) == 66


def test_a_node_keeps_one_temporary_file_and_decodes_again_if_it_is_gone(server, base):
    for segment in (1, 2, 3):
        store(base, "d", segment, 22)
    for path in temporary(base):
        path.unlink()
    for segment in (1, 2, 3):
        saved(server, single("d", segment, "SaveVideo"))
    [kept] = temporary(base)
    saved(server, single("d", 3, "SaveVideo", "video/renamed"))
    assert temporary(base) == {kept}
    kept.unlink()
    assert len(frames_of(saved(server, single("d", 3, "SaveVideo", "video/again")))) == 12
    assert len(frames_of(saved(server, single("d", 1, "SaveVideo", "video/back")))) == 12
