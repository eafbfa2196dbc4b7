import os

import pytest

from h3lean import CheckpointError


@pytest.fixture
def identity(tmp_path, monkeypatch):
    from h3lean.hosts.comfyui.checkpoints import named_files

    monkeypatch.setattr("folder_paths.input_directory", str(tmp_path))
    monkeypatch.setattr(named_files, "HASHED_WHOLE", 1 << 20)
    (tmp_path / "shots").mkdir()
    return lambda inputs: list(map(named_files.identity, named_files.references(inputs)))


@pytest.mark.parametrize(
    "inputs",
    [
        {"image": "shots/a b.png"},
        {"image": "shots\\a b.png [input]"},
        {"video": ' "{}/shots/a b.png" '},
        {"lora_1": {"on": True, "lora": "shots/a b.png"}},
        {"images": ["x", "y", "shots/a b.png"]},
        {"folder": "shots"},
    ],
)
def test_a_file_counts_however_a_widget_names_it(identity, tmp_path, inputs):
    inputs = {name: value.format(tmp_path) if isinstance(value, str) else value for name, value in inputs.items()}
    seen = [identity(inputs)]
    for content in ("old", "newer"):
        (tmp_path / "shots" / "a b.png").write_text(content)
        assert identity(inputs) not in seen
        seen.append(identity(inputs))


def test_a_large_file_is_told_apart_even_when_all_its_times_are_kept(identity, tmp_path, monkeypatch):
    monkeypatch.setattr("h3lean.hosts.comfyui.checkpoints.named_files.stamp", lambda path: path.exists() and (1, 1, 1))
    (tmp_path / "model.gguf").write_bytes(bytes(2 << 20))
    before = identity({"name": "model.gguf"})
    (tmp_path / "model.gguf").write_bytes(bytes(1 << 20) + b"\1" * (1 << 20))
    assert identity({"name": "model.gguf"}) != before


def test_one_changed_byte_of_a_large_file_counts(identity, tmp_path):
    (tmp_path / "model.gguf").write_bytes(bytes(2 << 20))
    os.utime(tmp_path / "model.gguf", (0, 0))
    before = identity({"name": "model.gguf"})
    with (tmp_path / "model.gguf").open("rb+") as file:
        file.seek(100_000)
        file.write(b"\1")
    assert identity({"name": "model.gguf"}) != before


def test_a_folder_past_the_limit_is_refused(identity, tmp_path, monkeypatch):
    monkeypatch.setattr("h3lean.hosts.comfyui.checkpoints.named_files.MOST_FILES", 1)
    for name in "ab":
        (tmp_path / "shots" / name).touch()
    with pytest.raises(CheckpointError, match="more than 1 entries"):
        identity({"folder": "shots"})
