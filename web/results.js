// Decides which texts each open workflow shows. ComfyUI's own progress text goes to whichever tab is in front.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { findRuns, isInFront, noteQueueing, runs, runsBeforeReload, tabs } from "./runs.js";
import { showNotes } from "./text_boxes.js";

const started = []; // the runs, in the order in which they began
const made = new Map(); // by recipe: the notes of the node that last ran it

// A run's events can arrive while we still ask the server about it, so everything waits its turn.
let turn = Promise.resolve();
const inTurn = (work) => (turn = turn.then(work).then(paint).catch(console.error));
const paint = () => showNotes(started.findLast(isInFront)?.notes ?? []);

/** A node and all above it, as ComfyUI's cache tells them apart. */
function recipe(prompt, id) {
  const ids = new Set([id]);
  for (const each of ids) {
    for (const value of Object.values(prompt[each]?.inputs ?? {})) if (Array.isArray(value)) ids.add(value[0]);
  }
  return JSON.stringify([...ids].map((each) => [each, prompt[each]?.class_type, prompt[each]?.inputs]));
}

function add(run, { node, author, ran = author, text, state }) {
  const others = run.notes.filter((each) => each.node !== node || each.author !== author);
  run.notes = [...others, { node, author, ran, text, state, type: run.prompt[node]?.class_type }];
  made.set(recipe(run.prompt, author), run.notes.filter((each) => each.author === author));
}

function start(run, { nodes: cached = [] } = {}) {
  for (const id of Object.keys(run.prompt)) {
    const key = recipe(run.prompt, id);
    if (!cached.includes(id)) made.delete(key);
    run.notes.push(...(made.get(key) ?? []).map((note) => ({ ...note, state: "reused" })));
  }
  started.push(run);
}

function finish(run) {
  run.ended = true;
}

function stop(run, { executed = [] }) {
  for (const note of run.notes) if (!note.state && !executed.includes(note.ran)) note.state = "stopped";
  finish(run);
}

/** ComfyUI sends a cached node's text again, which a new page has not seen. */
function addResent(run, { node, output }) {
  const kind = LiteGraph.registered_node_types[run.prompt[node]?.class_type];
  if (output?.text && kind?.nodeData.python_module === ours() && !run.notes.some((each) => each.node === node)) {
    add(run, { node, author: node, text: output.text.join("\n"), state: "reused" });
  }
}

const ours = () => LiteGraph.registered_node_types.H3LeanModel.nodeData.python_module;

const ENDINGS = { execution_success: finish, execution_error: stop, execution_interrupted: stop };
const HANDLERS = { execution_cached: start, h3lean_texts: add, executed: addResent, ...ENDINGS };

/** Goes through a run again, from what the server kept of it. */
function replay({ run, texts = {}, outputs = {}, status }) {
  const messages = Object.fromEntries(status?.messages ?? []);
  start(run, messages.execution_cached);
  for (const [node, authors] of Object.entries(texts)) {
    for (const [author, text] of Object.entries(authors)) add(run, { node, author, text });
  }
  for (const [node, output] of Object.entries(outputs)) addResent(run, { node, output });
  for (const [event, detail] of Object.entries(messages)) ENDINGS[event]?.(run, detail);
}

/** No event tells of a prompt that the server refuses, so the old texts are marked as soon as Run is pressed. */
function markAsPast(run) {
  if (run?.ended) for (const note of run.notes) note.state ??= "past";
}

app.registerExtension({
  name: "h3lean.results",
  setup() {
    inTurn(async () => (await runsBeforeReload()).forEach(replay));
    api.addEventListener("promptQueueing", () => {
      const run = started.findLast(isInFront);
      noteQueueing();
      inTurn(() => markAsPast(run));
    });
    api.addEventListener("promptQueued", () => inTurn(() => findRuns()));
    for (const [event, handle] of Object.entries(HANDLERS)) {
      api.addEventListener(event, ({ detail }) =>
        inTurn(async () => {
          if (!runs.has(detail.prompt_id)) await findRuns(detail.prompt_id);
          if (runs.has(detail.prompt_id)) handle(runs.get(detail.prompt_id), detail);
        }),
      );
    }
    // A switch of tabs, and an undo, build the nodes anew and end with this action.
    tabs().$onAction(({ name, after }) => name === "openWorkflow" && after(() => inTurn()));
  },
});
