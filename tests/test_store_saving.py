"""Keeping displaced samples, and what Windows and odd disks do to a save."""

import os
from pathlib import Path

import pytest
import torch

from h3lean import CheckpointError, files, load_latent
from h3lean.store import earlier, names
from h3lean.store.latent import Latent


def sample(value):
    return Latent(torch.full((1, 24, 2, 2, 2), float(value)))


def values_in(folder):
    return sorted(int(load_latent(path).video.max()) for path in folder.rglob("*.h3*"))


def refuse(*_):
    raise PermissionError(13, "Access is denied")


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize(("prefix", "naming"), [("a[1]", names.OURS), ("长" * 66, names.MYANG)])
def test_no_sample_is_lost_or_kept_twice(tmp_path, monkeypatch, hard_links, prefix, naming):
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    path = names.path_of(tmp_path, prefix, 1, naming)
    kept = [earlier.save(path, sample(value)) for value in (0, 1, 1, 0, 2)]
    assert [each and int(load_latent(each).video.max()) for each in kept] == [None, 0, None, 1, 0]
    assert values_in(tmp_path) == [0, 1, 2] and load_latent(path).video.max() == 2
    assert names.saved_segments(tmp_path, prefix) == [1] and not names.saved_segments(tmp_path / "earlier", prefix)


def test_the_same_sample_leaves_its_file_alone_unless_the_label_changes(tmp_path):
    earlier.save(tmp_path / "a.h3latent", sample(0))
    before = files.stamp(tmp_path / "a.h3latent")
    earlier.save(tmp_path / "a.h3latent", sample(0))
    assert files.stamp(tmp_path / "a.h3latent") == before
    earlier.save(tmp_path / "a.h3latent", Latent(sample(0).video, label=6))
    assert load_latent(tmp_path / "a.h3latent").label == 6


def test_a_file_that_we_cannot_read_is_kept_too(tmp_path):
    (tmp_path / "a.h3latent").write_text("from a later release")
    assert earlier.save(tmp_path / "a.h3latent", sample(0)).read_text() == "from a later release"


def test_a_file_that_cannot_be_kept_is_not_replaced(tmp_path):
    earlier.save(tmp_path / "a.h3latent", sample(0))
    (tmp_path / "earlier").touch()
    with pytest.raises(CheckpointError, match="was not saved"):
        earlier.save(tmp_path / "a.h3latent", sample(1))
    assert values_in(tmp_path) == [0]


def test_an_open_file_is_waited_for_but_not_for_ever(tmp_path, monkeypatch):
    tries = [refuse, refuse, Path.replace]
    monkeypatch.setattr(files, "PAUSES", [0] * 3)
    monkeypatch.setattr(Path, "replace", lambda *paths: (tries.pop(0) if tries else refuse)(*paths))
    earlier.save(tmp_path / "a.h3latent", sample(0))
    with pytest.raises(CheckpointError, match="another program has it open"):
        earlier.save(tmp_path / "a.h3latent", sample(1))
    assert load_latent(tmp_path / "a.h3latent").video.max() == 0


def test_long_paths_on_windows():
    deep = "film\\" * 50
    assert files.spelt_for_windows("C:\\output\\a") == "C:\\output\\a"
    assert files.spelt_for_windows(f"C:\\{deep}./a") == f"\\\\?\\C:\\{deep}a"
    share = files.spelt_for_windows(f"\\\\nas\\share\\{deep}a")
    assert share == files.spelt_for_windows(share) == f"\\\\?\\UNC\\nas\\share\\{deep}a"


def test_a_trial_write_finds_what_is_in_the_way_and_leaves_nothing(tmp_path):
    files.try_writing(tmp_path / "new" / "folder" / "a")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unplugged")
    for name, cause in (("file/b/a", "is a file"), ("link/a", "leads nowhere"), ("a" * 300, "too long")):
        with pytest.raises(OSError, match=cause):
            files.try_writing(tmp_path / name)
