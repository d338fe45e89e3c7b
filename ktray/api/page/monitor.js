// Asks the server how the chosen model is doing, one request at a time and only while the tab is in view.

import { getHealth, getJson } from "./api.js";
import { byId, patch } from "./dom.js";
import { counted } from "./format.js";
import { chosenModel, listModels, onChoice } from "./models.js";
import { picture, progress, SPEED_SAMPLES } from "./picture.js";

const PAUSE_MS = 1500;
const OVERDUE_MS = 5000;
const STATES = {
  ok: ["live", "Live"],
  recovering: ["waiting", "Recovering"],
  loading: ["waiting", "Loading"],
  draining: ["waiting", "Draining"],
  failed: ["down", "Failed"],
};
let isListed = false;
let previous = null;
let speeds = [];
let endPause = () => {};

export async function monitor() {
  onChoice(forget);
  for (;;) {
    while (document.hidden) {
      previous = null; // an average over the whole absence is not the current speed
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const overdue = setTimeout(() => showState("waiting", "Waiting"), OVERDUE_MS);
    const isDone = await refresh().catch(showFailure);
    clearTimeout(overdue);
    if (isDone) await new Promise((resolve) => setTimeout((endPause = resolve), PAUSE_MS));
  }
}

/** Returns false if it was cut short, because the user chose another model or left. */
async function refresh() {
  if (!isListed) await listModels();
  isListed = true;
  const model = chosenModel();
  const isStale = () => model !== chosenModel() || document.hidden;
  const { status, models, error } = await getHealth(model);
  if (isStale()) return false;
  if (!Object.hasOwn(models, model)) throw new Error(`The server no longer has ${model}.`);

  if (status === "ok") {
    const stats = await getJson(`stats?${new URLSearchParams({ model })}`);
    if (isStale()) return false;
    showStats(stats);
  } else previous = null;
  patch(byId("progress"), [progress(models[model])]);
  showState(...STATES[status]);
  showProblem(status === "loading" ? "" : error?.message);
  return true;
}

function showStats(stats) {
  const now = { tokens: stats.decode_tokens, seconds: performance.now() / 1000 };
  if (!previous || now.tokens < previous.tokens) speeds = [];
  else speeds = [...speeds, (now.tokens - previous.tokens) / (now.seconds - previous.seconds)].slice(-SPEED_SAMPLES);
  previous = now;
  patch(byId("context"), [`context of ${counted(stats.context_length, "token")}`]);
  patch(byId("picture"), picture(stats, speeds));
}

function showFailure(error) {
  isListed = false; // it may come back as another server
  previous = null;
  patch(byId("progress"), []);
  showState("down", "Unavailable");
  showProblem(error.message);
  return true;
}

/** What is shown belongs to the model that was chosen before. */
function forget() {
  previous = null;
  for (const id of ["context", "problem", "progress", "picture"]) patch(byId(id), []);
  showState("waiting", "Waiting");
  endPause();
}

// Patched, because a screen reader repeats whatever is written anew.
function showState(state, label) {
  document.body.dataset.state = state;
  patch(byId("state"), [label]);
}

function showProblem(message) {
  patch(byId("problem"), [message]);
}
