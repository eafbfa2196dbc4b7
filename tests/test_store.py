import os
import weakref
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_flatten

from h3lean import CheckpointError, load_latent, save_latent
from h3lean.geometry import Clip
from h3lean.store.cache import Cache

DATA = Path(__file__).parent / "data"
VIDEO = (torch.arange(24 * 37 * 2.0) / 64).view(1, 24, 37, 1, 2).half()
AUDIO = (-torch.arange(64 * 3.0) / 8).view(1, 32, 2, 3).half()
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def same(actual, expected):
    return actual.dtype == expected.dtype and torch.equal(actual, expected)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "草稿 1.h3latent"


@pytest.mark.parametrize("name", ["version1.h3latent", "myang.h3pass1"])
def test_released_files_keep_loading(name):
    latent = load_latent(DATA / name, segment=3, expected_frames=124)
    assert same(latent.video, VIDEO) and same(latent.audio, AUDIO)
    if latent.verified:
        assert same(latent.video_mask, torch.full((1, 1, 37, 1, 1), 0.5)) and latent.audio_mask.shape == (1, 1, 1, 3)
        assert (latent.extras, latent.origin["note"]) == ({"batch_index": [0]}, "样本")
    assert latent.verified == (name == "version1.h3latent")


def test_the_checksum_is_as_documented():
    with safe_open(DATA / "version1.h3latent", "pt") as file:
        metadata = file.metadata()
    data = metadata["h3lean"].encode()
    for name, tensor in sorted(load_file(DATA / "version1.h3latent").items()):
        data += f"{name} {tensor.numpy().dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes()
    assert metadata["h3lean_checksum"] == f"crc32:{zlib.crc32(data):08x}"


def test_our_file_has_all_that_myangs_has(path):
    ours = load_file(save_latent(path, VIDEO, AUDIO, segment=3, label=125))
    assert all(same(ours[name], tensor) for name, tensor in load_file(DATA / "myang.h3pass1").items())


@reusing_the_folder
@given(
    st.tuples(*[st.integers(1, 3)] * 4),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([torch.bool, torch.float32]),
    st.integers(1, 9999),
)
def test_views_come_back_bit_for_bit(path, sizes, dtype, mask_dtype, segment):
    batch, frames, height, width = sizes
    packed = torch.randn(batch, 24 * frames * height * width + 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    video = packed[:, 64:].view(batch, 24, frames, width, height).transpose(3, 4)
    audio, mask = packed[:, :64].view(batch, 32, 2, 1), torch.ones(1, dtype=mask_dtype).expand(1, 1, frames)
    save_latent(str(path), video, audio, video_mask=mask, audio_mask=mask, segment=segment)
    latent = load_latent(str(path), segment=segment)
    assert all(map(same, latent.tensors.values(), (video, audio, mask, mask)))


@pytest.mark.parametrize("frames", [5, 22, 124, 362])
def test_frames_are_counted_from_the_shape(path, frames):
    clip = Clip(64, 32, frames)
    latent = load_latent(save_latent(path, torch.zeros(clip.video_shape)))
    assert (latent.clip, latent.label, latent.audio) == (clip, frames, None)


def test_loading_releases_the_file(path):
    latent = load_latent(save_latent(path, VIDEO, AUDIO))
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    assert same(latent.video, VIDEO)


@pytest.mark.skipif(os.name == "nt", reason="has no umask")
def test_a_saved_file_is_as_readable_as_any_other(path):
    path.with_name("other").touch()
    assert save_latent(path, VIDEO).stat().st_mode == path.with_name("other").stat().st_mode


def test_guards(path):
    assert load_latent(DATA / "myang.h3pass1", expected_frames=125).clip.frames == 124
    with pytest.raises(CheckpointError, match="segment 3, not 4"):
        load_latent(DATA / "myang.h3pass1", segment=4)
    with pytest.raises(CheckpointError, match="holds 22 frames, not 125"):
        load_latent(save_latent(path, VIDEO[:, :, :7], label=125), expected_frames=125)


def number(value):
    return torch.tensor([value], dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"h3_pass1_version": number(2)}, "version 2.*Update h3lean"),
        ({"h3_pass1_version": None}, "another kind .* holds 'audio_latent', "),
        ({"video_latent": None}, "no video"),
        ({"audio_latent": None}, "no audio"),
        ({"video_latent": torch.zeros(1, 16, 2, 2, 2)}, r"\[1, 16, 2, 2, 2\], where H3 has floats \[B, 24"),
        ({"video_latent": VIDEO.int()}, "where H3 has floats"),
        ({"audio_latent": torch.zeros(2, 32, 2, 3)}, "its audio is"),
        ({"audio_latent": torch.zeros(1, 32, 2, 0)}, "its audio is"),
        ({"audio_latent": AUDIO / AUDIO}, "audio_latent` holds NaN"),
        ({"video_latent": 1 / VIDEO}, "video_latent` holds NaN or infinity"),
        ({"frames": torch.zeros(2)}, "`frames` is missing or not one integer"),
        ({"segment_index": number(0)}, "segments run from 1 to 9999"),
    ],
)
def test_wrong_contents_are_named(path, changes, cause):
    tensors = {**load_file(DATA / "myang.h3pass1"), **changes}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(CheckpointError, match=f"{path.name} cannot be loaded: .*{cause}"):
        load_latent(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty or truncated"),
        (lambda data: data[:-1], "truncated or damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum does not match"),
        (lambda data: data.replace(b"h3lean_checksum", b"h3lean_checksun"), "checksum does not match"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 7'), "version 7.*Update h3lean"),
        (lambda data: b"PK\3\4" + data, "a zip archive or a pickle"),
        (lambda data: b"\0" + data, "not a safetensors file"),
        (lambda data: (2**40).to_bytes(8, "little") + data[8:], "header claims 1,099,511,627,776 bytes"),
    ],
)
def test_damage_is_named(path, damage, cause):
    path.write_bytes(damage((DATA / "version1.h3latent").read_bytes()))
    with pytest.raises(CheckpointError, match=f"{path.name} cannot be loaded: .*{cause}"):
        load_latent(path)


@pytest.mark.parametrize(
    "details",
    [
        {"audio": AUDIO / AUDIO},
        {"audio": VIDEO},
        {"segment": 10_000},
        {"segment": 1.0},
        {"origin": {"text": "x" * 2**21}},
        {"origin": {"thing": object()}},
    ],
)
def test_a_bad_save_keeps_the_old_file(path, details):
    save_latent(path, VIDEO, AUDIO)
    with pytest.raises(CheckpointError, match=f"{path.name} was not saved"):
        save_latent(path, -VIDEO, **details)
    assert same(load_latent(path).video, VIDEO)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
TENSORS = st.sampled_from([torch.tensor(2), torch.zeros(0, 3), VIDEO.bfloat16()[0, 1], torch.ones(2, 1).bool().T])
TREES = st.recursive(
    LEAVES | TENSORS,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
)


@reusing_the_folder
@given(TREES)
def test_the_cache_gives_back_any_plain_structure(tmp_path, value):
    Cache(tmp_path).put("a" * 64, [value], 2**20)
    (leaves, shape), (expected, expected_shape) = tree_flatten(Cache(tmp_path).get("a" * 64)), tree_flatten([value])
    assert shape == expected_shape
    for leaf, original in zip(leaves, expected, strict=True):
        assert same(leaf, original) if torch.is_tensor(leaf) else repr(leaf) == repr(original)


def test_the_cache_evicts_only_its_own_least_used_entries(tmp_path):
    cache, (first, second, third) = Cache(tmp_path), (letter * 64 for letter in "abc")
    save_latent(tmp_path / "mine.h3cache", VIDEO)
    for age, key in enumerate((first, second)):
        cache.put(key, torch.zeros(1000), 10_000)
        os.utime(tmp_path / f"{key}.h3cache", (age, age))
    cache.get(first)
    cache.put(third, torch.zeros(1000), 10_000)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "m"]
    (tmp_path / f"{first}.h3cache").rename(tmp_path / f"{second}.h3cache")
    assert cache.get(second) is None


@pytest.mark.parametrize(
    ("value", "cause"), [([{"control": object()}], "not plain data"), (AUDIO / AUDIO, "NaN"), (VIDEO, "limit")]
)
def test_what_the_cache_refuses(tmp_path, value, cause):
    with pytest.raises(CheckpointError, match=cause):
        Cache(tmp_path).put("a" * 64, value, 1000)
    assert not list(tmp_path.iterdir())


def test_a_loaded_latent_is_freed_without_a_garbage_collection(tmp_path):
    video = weakref.ref(load_latent(save_latent(tmp_path / "a.h3latent", VIDEO, AUDIO)).video)
    assert video() is None
