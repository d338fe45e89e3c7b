// The server's models, and the one that the chat and the picture are about.

import { getJson } from "./api.js";
import { byId, h, patch } from "./dom.js";

const picker = byId("picker");

export const chosenModel = () => picker.value;

export const hasChoice = () => picker.length > 1;

export function onChoice(listener) {
  picker.addEventListener("change", listener);
}

/** The choice is kept if the server still has that model. */
export async function listModels() {
  const names = (await getJson("v1/models")).data.map(({ id }) => id);
  const before = chosenModel();
  patch(picker, names.map((name) => h("option", { value: name }, [name])));
  picker.value = names.includes(before) ? before : names[0];
  picker.hidden = !hasChoice();
  patch(byId("model"), [!hasChoice() && names[0]]);
  showTitle();
}

function showTitle() {
  document.title = `${chosenModel()} · ktray`;
}

onChoice(showTitle);
