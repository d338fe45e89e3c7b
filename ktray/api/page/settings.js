// The settings beside the chat. One that is empty is not sent, so the server's default holds.

import { byId } from "./dom.js";
import { chosenModel, hasChoice } from "./models.js";

/** Shows the user what is wrong, if anything is. */
export function checkSettings() {
  const temperature = byId("temperature");
  if (temperature.checkValidity()) return true;
  byId("settings").open = true;
  return temperature.reportValidity();
}

export function requestFor(messages) {
  const [system, temperature, effort] = ["system", "temperature", "effort"].map((id) => byId(id).value.trim());
  return {
    model: hasChoice() ? chosenModel() : undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: temperature ? Number(temperature) : undefined,
    reasoning_effort: effort || undefined,
  };
}
