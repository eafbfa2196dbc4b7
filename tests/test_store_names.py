import os
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from h3lean import CheckpointError
from h3lean.store import names, tokens


def touch(root, *files):
    for age, name in enumerate(files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
        os.utime(root / name, (age, age))


@pytest.mark.parametrize(
    "prefix", ["视频/my clip", " 视频 \\ my clip \n", "/视频//my clip", '"视频/my clip"', "{}/视频/my clip"]
)
def test_prefixes_as_people_type_them(tmp_path, prefix):
    assert names.path_of(tmp_path, prefix.format(tmp_path), 12) == tmp_path / "视频" / "my clip_0012.h3latent"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.lists(st.sampled_from(["..", ".", "/", "\\", " ", "a", "C:", "%date:.%", "\0", "段"]) | st.text(max_size=2)))
def test_no_prefix_leaves_the_folder(tmp_path, parts):
    root, prefix = tmp_path / "output", "".join(parts)
    touch(tmp_path, "a", "output/latents/b")
    try:
        paths = [names.named_file(root, prefix), *names.candidates(root, prefix, 1)]
    except CheckpointError:
        return
    assert all(root in path.resolve().parents for path in paths if path)


def test_a_link_may_lead_to_another_disk_but_a_prefix_may_not(tmp_path):
    root = tmp_path / "output"
    touch(tmp_path, "disk/H3_0001.h3latent", "output/other")
    (root / "latents").symlink_to(tmp_path / "disk")
    assert names.find(root, "latents/H3", 1).samefile(tmp_path / "disk" / "H3_0001.h3latent")
    for prefix in ("latents/../a", "..\\a", "a/ .. /../b", f"{tmp_path}/disk/H3", "D:\\H3", f"{root}/../disk/H3"):
        for look in (names.path_of, names.find):
            with pytest.raises(CheckpointError, match="outside"):
                look(root, prefix, 1)


@pytest.mark.parametrize(
    ("prefix", "cause"), [("ab:c", "':'"), ("nul/a", "reserves"), ("长" * 70, "longer than"), ("a/" * 999, "longer")]
)
def test_impossible_names_are_explained(tmp_path, prefix, cause):
    with pytest.raises(CheckpointError, match=cause):
        names.path_of(tmp_path, prefix, 1)


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("%date:yyyy-MM-dd%/H3", "2027-03-04/H3"),
        ("%date:yy.M.d hhmmss%", "27.3.4 150607"),
        ("%year%%month%%day%_%hour%%minute%%second%", "20270304_150607"),
        ("100% of %width% %KSampler.seed% %other%", "100% of 864 a_b %other%"),
    ],
)
def test_tokens(tmp_path, monkeypatch, prefix, expected):
    monkeypatch.setattr(time, "localtime", lambda: time.struct_time((2027, 3, 4, 15, 6, 7, 3, 63, 0)))
    prefix = tokens.with_values(prefix, {"width": 864, "KSampler.seed": "a/b"})
    assert names.path_of(tmp_path, prefix, 1) == tmp_path / f"{expected}_0001.h3latent"


def test_the_newer_of_the_two_names_is_found_and_the_others_are_listed(tmp_path):
    files = ["a[1]_0002.h3latent", "a[1]_一采检查点_第02段.h3pass1", "a[1]_一采检查点_第110段.h3pass1"]
    touch(tmp_path, *files, "a1_0005.h3latent")
    assert names.find(tmp_path, "a[1]", 2).name == files[1]
    with pytest.raises(CheckpointError, match=r"segments of this prefix: 2, 110\."):
        names.find(tmp_path, "a[1]", 3)
    with pytest.raises(CheckpointError, match="Nothing is saved"):
        names.find(tmp_path, "b/c", 3)


@pytest.mark.parametrize(
    "name", ["latents/H3_0007.h3latent", "latents\\H3_0007", "H3_0007.h3latent", ' "{}/latents/H3_0007.h3latent"\n']
)
def test_a_file_is_found_by_its_name_or_path(tmp_path, name):
    touch(tmp_path, "latents/H3_0007.h3latent", "latents/H3_0001.h3latent")
    assert names.find(tmp_path, name.format(tmp_path), 1) == tmp_path / "latents" / "H3_0007.h3latent"


@pytest.mark.parametrize("wrong", ["film/Shto_0003.h3latent", "flim/shot", "shot_0003.h3latent"])
def test_a_wrong_name_gets_a_few_near_ones(tmp_path, wrong):
    touch(tmp_path, "unrelated_0003.h3latent", *(f"film/shot_{number:04}.h3latent" for number in range(1, 60)))
    (tmp_path / "film" / "loop").symlink_to(tmp_path)
    with pytest.raises(CheckpointError) as caught:
        names.find(tmp_path, wrong, 3)
    near = str(caught.value).splitlines()[1:]
    assert (near[0], len(near)) == ("film/shot_0003.h3latent", 5)


def test_many_segments_make_a_short_list():
    assert names.spans_of([1, 2, 4, 5, 6, 9]) == "1, 2, 4 to 6, 9"
    assert names.spans_of(list(range(1, 9999, 2))).endswith("17, 19 and more, up to 9997")
