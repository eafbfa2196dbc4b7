// Decides which texts belong to which open workflow. ComfyUI's own progress text goes to whichever tab is in front.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { showNotes } from "./text_boxes.js";

const runs = new Map(); // by prompt id: { tab, prompt, notes }
const latest = new WeakMap(); // by tab: its run that started last
const made = new Map(); // by recipe: the notes of the node that last ran it

// A run's first events can arrive before the reply that tells us its id, so everything waits its turn.
let turn = Promise.resolve();
const inTurn = (work) => (turn = turn.then(work).then(paint).catch(console.error));
const on = (event, handle) =>
  api.addEventListener(event, ({ detail }) =>
    inTurn(() => runs.has(detail.prompt_id) && handle(runs.get(detail.prompt_id), detail)),
  );

const tabs = () => app.extensionManager.workflow;
const paint = () => showNotes(latest.get(tabs().activeWorkflow)?.notes ?? []);

/** A node and all above it, as ComfyUI's cache tells them apart. */
function recipe(prompt, id) {
  const ids = new Set([id]);
  for (const each of ids) {
    for (const value of Object.values(prompt[each]?.inputs ?? {})) if (Array.isArray(value)) ids.add(value[0]);
  }
  return JSON.stringify([...ids].map((each) => [each, prompt[each]?.class_type, prompt[each]?.inputs]));
}

function add(run, { node, author, ran, text, state }) {
  const others = run.notes.filter((each) => each.node !== node || each.author !== author);
  run.notes = [...others, { node, author, ran, text, state, type: run.prompt[node]?.class_type }];
  made.set(recipe(run.prompt, author), run.notes.filter((each) => each.author === author));
}

function start(run, { nodes: cached }) {
  for (const id of Object.keys(run.prompt)) {
    const key = recipe(run.prompt, id);
    if (!cached.includes(id)) made.delete(key);
    run.notes.push(...(made.get(key) ?? []).map((note) => ({ ...note, state: "reused" })));
  }
  latest.set(run.tab, run);
}

function stop(run, { executed = [] }) {
  for (const note of run.notes) if (!note.state && !executed.includes(note.ran)) note.state = "stopped";
}

/** ComfyUI sends a cached node's text again, which a page that was reloaded has not seen. */
function addResent(run, { node, output }) {
  const kind = LiteGraph.registered_node_types[run.prompt[node]?.class_type];
  if (output?.text && kind?.nodeData.python_module === ours() && !run.notes.some((each) => each.node === node)) {
    add(run, { node, author: node, text: output.text.join("\n"), state: "reused" });
  }
}

const ours = () => LiteGraph.registered_node_types.H3LeanModel.nodeData.python_module;

/** Only here are a run's id and its tab known together: two tabs of one template have the same workflow id. */
function followSubmissions() {
  const submit = api.queuePrompt;
  api.queuePrompt = function (number, data, ...rest) {
    const run = { tab: tabs().activeWorkflow, prompt: data.output, notes: [] };
    const reply = submit.call(this, number, data, ...rest);
    inTurn(() => reply.then(({ prompt_id }) => runs.set(prompt_id, run), () => refuse(run)));
    return reply;
  };
}

/** What was said of nodes that have changed since is no longer true. */
function refuse({ tab, prompt }) {
  const run = latest.get(tab);
  if (run) run.notes = run.notes.filter(({ author }) => recipe(run.prompt, author) === recipe(prompt, author));
}

/** Runs that were queued before the page was reloaded. */
async function adopt(promptId) {
  const queue = await (await api.fetchApi("/queue")).json();
  const [, , prompt, extra] = queue.queue_running.find(([, id]) => id === promptId) ?? [];
  const id = extra?.extra_pnginfo?.workflow?.id;
  const tab = [tabs().activeWorkflow, ...tabs().openWorkflows].find((each) => id && each?.activeState?.id === id);
  if (tab) latest.set(tab, runs.set(promptId, { tab, prompt, notes: [] }).get(promptId));
}

app.registerExtension({
  name: "h3lean.results",
  setup() {
    followSubmissions();
    api.addEventListener("h3lean_texts", ({ detail }) =>
      inTurn(() => runs.has(detail.prompt_id) || adopt(detail.prompt_id)),
    );
    on("h3lean_texts", add);
    on("execution_cached", start);
    on("executed", addResent);
    on("execution_error", stop);
    on("execution_interrupted", stop);
    // A switch of tabs, and an undo, build the nodes anew and end with this action.
    tabs().$onAction(({ name, after }) => name === "openWorkflow" && after(() => inTurn()));
  },
});
