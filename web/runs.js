// Knows which tab each of this page's runs came from. The server has only the workflow's id, which two tabs of one
// template share.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STORED = "h3lean.runs";
const LATEST_RUNS = 64;

export const runs = new Map(); // by prompt id: { prompt, workflowId, tab, path, notes }
const queuedFrom = new Map(); // by workflow id: the tab in which Run was pressed last

export const tabs = () => app.extensionManager.workflow;
export const noteQueueing = () => queuedFrom.set(app.rootGraph.id, tabs().activeWorkflow);
const get = async (route) => (await api.fetchApi(route)).json();

/** A run from before a reload, or one that a script queued, has only a path until that tab comes to the front. */
export function isInFront(run) {
  const front = tabs().activeWorkflow;
  if (run.path === front?.path && run.workflowId === app.rootGraph.id) run.tab ??= front;
  return !!front && run.tab === front;
}

function keep([, id, prompt, extra], path) {
  const workflowId = extra.extra_pnginfo?.workflow?.id;
  if (!runs.has(id)) runs.set(id, { prompt, workflowId, path, tab: queuedFrom.get(workflowId), notes: [] });
  return runs.get(id);
}

/** Takes in all that wait or run, before Run is pressed in another tab. The one asked for may have ended already. */
export async function findRuns(promptId) {
  const { queue_running, queue_pending } = await get("/queue");
  const ended = promptId ? Object.values(await get(`/history/${promptId}`)).map(({ prompt }) => prompt) : [];
  for (const item of [...queue_running, ...queue_pending, ...ended]) {
    if (item[3].client_id === api.clientId) keep(item, tabs().activeWorkflow?.path);
  }
}

/** Those that have begun, oldest first, each with its texts and whatever else /history has of it. */
export async function runsBeforeReload() {
  const paths = new Map(JSON.parse(sessionStorage.getItem(STORED)));
  if (!paths.size || !app.extensionManager.setting.get("Comfy.Workflow.Persist")) return []; // no tab comes back
  const { queue_running, queue_pending } = await get("/queue");
  const begun = await get(`/history?max_items=${LATEST_RUNS}`);
  for (const item of queue_running) begun[item[1]] ??= { prompt: item };
  for (const item of queue_pending) if (paths.has(item[1])) keep(item, paths.get(item[1]));
  return Object.entries(begun)
    .filter(([id]) => paths.has(id))
    .map(([id, entry]) => ({ ...entry, run: keep(entry.prompt, paths.get(id)), texts: entry.prompt[3].h3lean_texts }));
}

// Saving or renaming changes a tab's path, so the paths are written at the last moment.
addEventListener("pagehide", () => {
  const open = new Set(tabs().openWorkflows);
  const kept = [...runs].filter(([, { tab }]) => !tab || open.has(tab));
  sessionStorage.setItem(STORED, JSON.stringify(kept.map(([id, { tab, path }]) => [id, tab?.path ?? path])));
});
