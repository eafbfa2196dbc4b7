"""Files that others wrote, and `h3lean inspect`."""

import json

import pytest
import torch
from safetensors.torch import save_file

from h3lean import CheckpointError, load_latent, save_latent
from h3lean.cli import inspect
from h3lean.cli.main import main
from h3lean.store import latent

VIDEO, AUDIO = torch.arange(24 * 37 * 2.0).view(1, 24, 37, 1, 2).half(), torch.ones(1, 32, 2, 3).half()
GRAPH = {
    "1": {"class_type": "PrimitiveStringMultiline", "inputs": {"value": "a cat\non a mat"}},
    "2": {"class_type": "MiniMaxH3ImageToVideo", "inputs": {"prompt": ["1", 0]}},
    "3": {"class_type": "RandomNoise", "inputs": {"noise_seed": 0}},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "草稿 1.safetensors"


def test_a_plain_pair(path):
    save_file({"video": VIDEO, "audio": AUDIO, "frames": torch.zeros(3)}, path, {"prompt": "a dog"})
    loaded = load_latent(path, segment=4, expected_frames=124)
    assert torch.equal(loaded.video, VIDEO) and torch.equal(loaded.audio, AUDIO)
    assert (loaded.origin, loaded.verified) == ({"prompt": "a dog"}, False)


def test_comfyuis_own_files_hold_one_stream(path):
    save_file(
        {"latent_tensor": VIDEO, "latent_format_version_0": torch.tensor([])}, path, {"prompt": json.dumps(GRAPH)}
    )
    loaded = load_latent(path)
    assert torch.equal(loaded.video, VIDEO) and (loaded.audio, loaded.origin) == (None, {"graph": GRAPH})
    save_file({"latent_tensor": AUDIO}, path)
    for _ in ("theirs", "saved again by us"):
        with pytest.raises(CheckpointError, match="sound alone"):
            load_latent(path)
        sound = latent.load(path, needs_picture=False)
        assert torch.equal(sound.audio, AUDIO) and list(sound.tensors) == ["audio_latent"]
        latent.save(path, sound)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ({"blocks.0.mlp.fc1.weight": VIDEO}, "a model, not a latent"),
        ({"blocks.0.mlp.fc1.lora_A.weight": VIDEO}, "a LoRA"),
        ({"decoder.conv.weight": VIDEO}, "a VAE"),
        ({"latent_tensor": torch.zeros(1, 4, 8, 8)}, r"latent of another model, with the shape \[1, 4, 8, 8\]"),
        ({"video": torch.zeros(1, 128, 2, 2, 2), "audio": AUDIO}, "where H3 has floats"),
        ({"video": VIDEO}, "which holds 'video'"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a picture"),
        (b"\0\0\0 ftypisom\0\0\2\0", "a video"),
        (b'{"123": {"inputs": {}}}', "JSON"),
        (b"version https://git-lfs", "never downloaded"),
    ],
)
def test_any_other_file_is_named_for_what_it_is(path, content, kind):
    path.write_bytes(content) if isinstance(content, bytes) else save_file(content, path)
    with pytest.raises(CheckpointError, match=kind):
        load_latent(path)


def test_odd_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert torch.equal(load_latent(save_latent("~a.h3latent", VIDEO)).video, VIDEO)
    with pytest.raises(CheckpointError, match="it is a folder"):
        load_latent(tmp_path)


def test_inspect(path, capsys):
    save_latent(path, VIDEO, AUDIO, origin={"note": "\x1b[2J", "graph": GRAPH})
    assert main(["inspect", f' "{path}" ', "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["frames"], facts["width"], facts["checksum"]) == (124, 32, "matches")
    assert (facts["prompts"], facts["seeds"]) == (["a cat\non a mat"], [0])
    assert facts["tensors"]["audio_latent"] == {"dtype": "float16", "shape": [1, 32, 2, 3]}
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert "float16 [1, 24, 37, 1, 2]" in text and "a cat on a mat" in text and "\x1b" not in text


def test_inspect_goes_through_folders_and_past_a_bad_file(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 1
    assert "a folder with no saved latent" in capsys.readouterr().err
    for seed, name in enumerate(("shots/a.h3latent", "shots/earlier/b.h3latent", "c.h3latent")):
        save_latent(tmp_path / name, VIDEO, origin={"seed": seed})
    (tmp_path / "shots" / "a.mp4").touch()
    (tmp_path / "shots" / "0.h3latent").touch()
    with pytest.raises(CheckpointError, match=r"^\S+0.h3latent cannot be loaded: it is empty or truncated.$"):
        inspect.run([tmp_path / "shots", tmp_path / "c.h3latent"], json=True)
    assert [each["seeds"] for each in json.loads(capsys.readouterr().out)] == [[0], [1], [2]]
