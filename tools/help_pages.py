"""Rewrites the lists that end each help page, from the node schemas and their translations.

python -m tools.help_pages COMFYUI_FOLDER
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from h3lean.bench.in_comfyui import import_comfyui

REPOSITORY = Path(__file__).parents[1]
HEADINGS = {"en": ("## Inputs", "## Output"), "zh": ("## 输入", "## 输出")}


def english(schema: Any) -> dict[str, Any]:
    """In the form of an entry of `nodeDefs.json`."""
    return {
        "display_name": schema.display_name,
        "description": schema.description,
        "inputs": {each.id: {"name": each.id, "tooltip": each.tooltip} for each in schema.inputs},
        "outputs": {str(slot): {"tooltip": each.tooltip} for slot, each in enumerate(schema.outputs)},
    }


def chinese() -> dict[str, Any]:
    return json.loads((REPOSITORY / "locales" / "zh" / "nodeDefs.json").read_text(encoding="utf-8"))


def pages() -> Iterator[tuple[Path, str]]:
    """Each page as it should be. All that is above its lists stays."""
    from h3lean.hosts.comfyui.nodes import NODES

    for schema in (node.define_schema() for node in NODES):
        for language, name, texts in (
            ("en", f"{schema.node_id}.md", english(schema)),
            ("zh", f"{schema.node_id}/zh.md", chinese()[schema.node_id]),
        ):
            path, (inputs, outputs) = REPOSITORY / "web" / "docs" / name, HEADINGS[language]
            prose = path.read_text(encoding="utf-8").partition(inputs)[0].strip()
            items = "\n".join(_item(each, **texts["inputs"][each.id]) for each in schema.inputs)
            results = [each["tooltip"] for each in texts["outputs"].values()]
            yield path, "\n\n".join([prose, inputs, items, outputs, *results]) + "\n"


def _item(declared: Any, name: str, tooltip: str) -> str:
    """The panel that shows help is too narrow for a table."""
    default = getattr(declared, "default", None)
    label = f"**{name}**" if name == declared.id else f"**{name}** {declared.id}"
    return f"- {label}{'' if default is None else f' = `{default}`'}: {tooltip}"


if __name__ == "__main__":
    import_comfyui(Path(sys.argv[1]))
    for path, text in pages():
        path.write_text(text, encoding="utf-8", newline="\n")
