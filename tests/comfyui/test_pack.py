"""The folder in custom_nodes: what it tells users, and what loading it does."""

import json
import re
import subprocess
import sys

import pytest
from installed import REPOSITORY, copy_pack

from tools import help_pages


@pytest.fixture
def schemas():
    from h3lean.hosts.comfyui.nodes import NODES

    return [node.define_schema() for node in NODES]


def texts(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {place: text for name, branch in tree.items() for place, text in texts(branch, (*path, name)).items()}


def test_every_text_exists_in_english_and_in_chinese(schemas):
    english, chinese = texts({each.node_id: help_pages.english(each) for each in schemas}), texts(help_pages.chinese())
    assert chinese.keys() == english.keys()
    assert [place for place, text in english.items() if not text] == []
    for place, text in chinese.items():
        assert not re.search(r"[{}@$|]", text), f"{place}: the frontend's translator reads these as syntax"
        assert place[-1] in ("name", "display_name") or re.search("[一-鿿]", text), place


def test_a_tooltip_names_the_same_choices_in_both_languages(schemas):
    for schema in schemas:
        for each in schema.inputs:
            translated = help_pages.chinese()[schema.node_id]["inputs"][each.id]["tooltip"]
            for option in getattr(each, "options", ()):
                assert (option in each.tooltip) == (option in translated), (schema.node_id, option)


def test_the_help_pages_are_up_to_date():
    pages = dict(help_pages.pages())
    assert set(pages) == set((REPOSITORY / "web").rglob("*.md"))
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run python -m tools.help_pages COMFYUI_FOLDER"


def test_the_manual_names_every_input(schemas):
    manual = "".join(path.read_text(encoding="utf-8") for path in (REPOSITORY / "docs").glob("*.md"))
    widgets = [each.id for schema in schemas for each in schema.inputs if hasattr(each, "default")]
    assert [name for name in [*widgets, *(each.node_id for each in schemas)] if f"`{name}`" not in manual] == []


def test_comfyui_reads_the_registry_metadata():
    from comfy_config.config_parser import extract_node_configuration

    import h3lean

    configuration = extract_node_configuration(REPOSITORY)
    assert (configuration.project.version, configuration.project.dependencies) == (h3lean.__version__, [])
    assert (REPOSITORY / configuration.tool_comfy.web / "docs").is_dir()


def test_loading_is_light_and_alters_nothing_and_sampling_needs_no_extras(comfyui, tmp_path):
    copy_pack(pack := tmp_path / "h3lean-main (1).v2 副本")
    command = [
        sys.executable,
        REPOSITORY / "tests" / "load_pack.py",
        comfyui,
        pack,
        "triton",
        "sageattention",
        "diffusers",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    facts = json.loads(process.stdout.splitlines()[-1])
    assert facts["altered"] == []
    assert [name for name in facts["imported"] if re.search(r"\.(kernels|backends|weights|vae|parallel)\b", name)] == []
    assert "1 step" in facts["report"]
