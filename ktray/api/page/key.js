// The API key, which is asked for when the server wants one and is kept for this tab only.

import { byId } from "./dom.js";

const NAME = "ktray-api-key";
const form = byId("key-form");
const input = byId("key");
let key = stored((storage) => storage.getItem(NAME));

export const currentKey = () => key;

/** Resolves once there is a key to try in place of `refused`. */
export function anotherKey(refused, signal) {
  if (key !== refused) return Promise.resolve();
  if (form.hidden) {
    key = null;
    stored((storage) => storage.removeItem(NAME));
    byId("key-reason").textContent = refused ? "The server refused that key." : "This server needs an API key.";
    form.hidden = false;
  }
  input.focus();
  return new Promise((resolve, reject) => {
    form.addEventListener("submit", resolve, { once: true, signal });
    signal?.addEventListener("abort", () => reject(signal.reason));
  });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  key = input.value.trim();
  stored((storage) => storage.setItem(NAME, key));
  form.reset();
  form.hidden = true;
  byId("message").focus();
});

/** A browser that blocks cookies also refuses storage. The key then lasts until the page is left. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
