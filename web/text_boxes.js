// Draws texts on their nodes, and on each subgraph node around them. They are never saved with a workflow.
import { app } from "../../scripts/app.js";

const NAME = "h3lean_text";
const SHORT = 150; // characters, for which a node is not made wider
const LEAST_WIDTH = 380;
const MOST_HEIGHT = 320;
const MARGIN = 10;
const STYLE = `box-sizing: border-box; padding: 4px 8px; border-radius: 6px; overflow-y: auto; font: 12px/16px sans-serif;
  white-space: pre-wrap; overflow-wrap: anywhere; user-select: text; cursor: text;
  color: var(--input-text); background: var(--comfy-input-bg);`;
const STATES = {
  reused: "From an earlier run, whose result ComfyUI reused:",
  stopped: "The run stopped here:",
  past: "From the run before:",
};

let shown = new Map(); // by node: its text

/** The nodes that an id such as 140:127 leads through, from the top level down. */
function pathTo(id) {
  const path = [];
  for (const part of id.split(":")) path.push((path.length ? path.at(-1)?.subgraph : app.rootGraph)?.getNodeById(part));
  return path;
}

export function showNotes(notes) {
  const parts = new Map();
  for (const note of notes) {
    const path = pathTo(note.node);
    const own = path.at(-1);
    if (!own || own.type !== note.type) continue; // deleted since
    const shared = notes.some((other) => other.node === note.node && other !== note);
    for (const node of path) {
      const titles = [node !== own && own.title, shared && pathTo(note.author).at(-1)?.title].filter(Boolean);
      const lines = [titles.length && `[${titles.join(": ")}]`, STATES[note.state], note.text];
      parts.set(node, [...(parts.get(node) ?? []), lines.filter(Boolean).join("\n")]);
    }
  }
  const before = shown;
  shown = new Map([...parts].map(([node, texts]) => [node, texts.join("\n\n")]));
  for (const node of new Set([...before.keys(), ...shown.keys()])) {
    if (node.graph && before.get(node) !== shown.get(node)) write(node, shown.get(node) ?? "");
  }
}

function write(node, text) {
  let box = node.widgets?.find((widget) => widget.name === NAME);
  if (text) {
    box ??= addBox(node);
    const width = Math.max(node.size[0], text.length > SHORT ? LEAST_WIDTH : 0);
    box.element.textContent = text;
    box.element.style.minHeight = `${Math.min(heightOf(text, width - 3 * MARGIN), MOST_HEIGHT)}px`;
    node.setSize([width, Math.max(node.size[1], node.computeSize()[1])]);
  } else if (box) {
    node.removeWidget(box);
  }
  node.setDirtyCanvas(true, true);
}

function addBox(node) {
  const element = Object.assign(document.createElement("div"), { className: NAME, style: STYLE });
  element.style.contain = "size"; // or Nodes 2.0 would grow with a long text, where it should scroll
  const box = node.addDOMWidget(NAME, NAME, element, {
    serialize: false,
    getValue: () => element.textContent,
    getMinHeight: () => parseInt(element.style.minHeight) + 2 * MARGIN,
  });
  box.serialize = false;
  return box;
}

/** Measured apart, because a node in a closed subgraph is not on the page. */
function heightOf(text, width) {
  const sample = Object.assign(document.createElement("div"), { textContent: text, style: STYLE });
  Object.assign(sample.style, { position: "fixed", width: `${width}px` });
  const height = document.body.appendChild(sample).offsetHeight;
  sample.remove();
  return height;
}
