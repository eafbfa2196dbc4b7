import os
import threading
import time

import pytest

from h3lean import CheckpointError


@pytest.fixture
def named_files(tmp_path, monkeypatch):
    import folder_paths

    from h3lean.hosts.comfyui.checkpoints import named_files

    models = {kind: ([str(tmp_path / each) for each in (kind, f"more {kind}")], {".pt"}) for kind in ("loras", "vae")}
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", {**models, "embeddings": ([], set())})
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    monkeypatch.setattr(named_files, "HASHED_WHOLE", 1 << 20)
    for memory in ("_first_named", "_first_stamps"):
        monkeypatch.setattr(named_files, memory, {})
    for folder in ("shots", "loras", "more loras", "vae"):
        (tmp_path / folder).mkdir()
    return named_files


@pytest.fixture
def look(named_files):
    return lambda inputs, kind="Other": list(map(named_files.Sighting.of, named_files.references(kind, inputs)))


@pytest.fixture
def identity(look):
    return lambda *arguments: [each.identity for each in look(*arguments)]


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


@pytest.mark.parametrize("name", ["a.pt", " a.pt", '"a.pt', "b\\a.pt", "/a.pt", "../a.pt", "gone/../a.pt"])
@pytest.mark.parametrize("kind", ["LoraLoader", "Other"])
def test_the_file_that_comfyui_would_open_counts(look, tmp_path, name, kind):
    import folder_paths

    path = tmp_path / "loras" / name.rpartition("/")[2]
    path.write_text("old")
    assert path.samefile(folder_paths.get_full_path("loras", name))
    [old] = look({"lora_name": name}, kind)
    path.write_text("newer")
    [new] = look({"lora_name": name}, kind)
    assert old.identity != new.identity and new.replaced and not old.still_holds()


def test_namesakes_that_comfyui_would_not_open_do_not_count(identity, tmp_path):
    for folder in ("loras", "more loras", "vae", "."):
        (tmp_path / folder / "a.pt").write_text(folder)
    (tmp_path / "vae" / "b.pt").touch()
    before = identity({"lora_name": "a.pt"}, "LoraLoader")
    for folder in ("more loras", "vae", "."):
        (tmp_path / folder / "a.pt").write_text("changed")
    assert identity({"lora_name": "a.pt"}, "LoraLoader") == before


def test_a_prompt_is_watched_without_the_disk_and_changes_are_noticed(named_files, look, tmp_path, monkeypatch):
    inputs, threads, stat = {"folder": "shots", "name": "a.pt"}, [], os.stat
    for name in ("shots/first", "loras/a.pt", "loras/older"):
        (tmp_path / name).write_text(name)
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "stat", lambda *args, **kwargs: threads.append(threading.get_ident()) or stat(*args, **kwargs)
        )
        named_files.watch([{"class_type": "Other", "inputs": inputs}])
        while not named_files._first_stamps:
            time.sleep(0.01)
    assert threads and threading.get_ident() not in threads
    time.sleep(0.02)  # the disk's clock is coarse
    (tmp_path / "shots" / "first").unlink()
    (tmp_path / "loras" / "older").replace(tmp_path / "loras" / "a.pt")
    assert [each.replaced for each in look(inputs)] == [True, True]


def test_a_folder_that_was_left_alone_is_not_replaced(named_files, look, tmp_path):
    (tmp_path / "shots" / "first").touch()
    named_files.watch([{"class_type": "Other", "inputs": {"folder": "shots"}}])
    assert not look({"folder": "shots"})[0].replaced
