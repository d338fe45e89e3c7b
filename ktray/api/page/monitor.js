// Asks the server how it is doing, one request at a time and only while the tab is in view.

import { getJson } from "./api.js";
import { byId, patch } from "./dom.js";
import { counted } from "./format.js";
import { picture, SPEED_SAMPLES } from "./picture.js";

const PAUSE_MS = 1500;
const OVERDUE_MS = 5000;
let model = null;
let previous = null;
let speeds = [];

export async function monitor() {
  for (;;) {
    while (document.hidden) {
      previous = null; // an average over the whole absence is not the current speed
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const overdue = setTimeout(() => showState("waiting", "Waiting"), OVERDUE_MS);
    try {
      await refresh();
      showState("live", "Live");
      showProblem("");
    } catch (error) {
      model = previous = null; // it may come back as another server
      showState("down", "Unavailable");
      showProblem(error.message);
    }
    clearTimeout(overdue);
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

async function refresh() {
  if (!model) {
    model = (await getJson("v1/models")).data[0].id;
    byId("model").textContent = model;
    document.title = `${model} · ktray`;
  }
  const stats = await getJson("stats");
  const now = { tokens: stats.decode_tokens, seconds: performance.now() / 1000 };
  if (!previous || now.tokens < previous.tokens) speeds = [];
  else speeds = [...speeds, (now.tokens - previous.tokens) / (now.seconds - previous.seconds)].slice(-SPEED_SAMPLES);
  previous = now;
  patch(byId("context"), [`context of ${counted(stats.context_length, "token")}`]);
  patch(byId("picture"), picture(stats, speeds));
}

// Patched, because a screen reader repeats whatever is written anew.
function showState(state, label) {
  document.body.dataset.state = state;
  patch(byId("state"), [label]);
}

function showProblem(message) {
  patch(byId("problem"), [message]);
}
