// The conversation and its controls.

import { Answer } from "./answer.js";
import { streamChat } from "./api.js";
import { copyCode } from "./copy.js";
import { append, byId, h } from "./dom.js";
import { Scroller } from "./scroller.js";
import { checkSettings, requestFor } from "./settings.js";

const [log, input, composer] = ["log", "message", "composer"].map(byId);
const scroller = new Scroller(byId("scroll"));
let messages = [];
let running = null; // the request's AbortController
let failed = null; // the last turn, if it got no answer; it is not among the messages

async function ask(text) {
  failed?.turn.classList.add("dropped");
  failed = null;
  const question = { role: "user", content: text };
  const turn = append(log, h("div", { class: "turn" }));
  append(turn, h("article", { class: "question", "aria-label": "You" }, [text]));
  const answer = new Answer(turn, scroller);
  const controller = new AbortController();
  setRunning(controller, "Answering.");
  scroller.toEnd();

  let error = null;
  try {
    for await (const [chunk, seconds] of streamChat(requestFor([...messages, question]), controller.signal)) {
      answer.take(chunk, seconds);
    }
  } catch (caught) {
    error = caught;
  }
  const wasStopped = error && controller.signal.aborted;
  controller.abort(); // after an error, the server may still be sending
  if (running !== controller) return; // a new chat has begun

  const notes = [];
  if (wasStopped) notes.push(h("span", {}, ["Stopped"]));
  else if (error) notes.push(h("p", { class: "error", role: "alert" }, [error.message]));
  if (!error || (wasStopped && answer.content)) {
    messages.push(question, { role: "assistant", content: answer.content });
  } else {
    failed = { turn, text };
    const button = (value) => h("button", { type: "button", value }, [value]);
    notes.push(h("div", { class: "again" }, [button("Retry"), button("Edit")]));
  }
  answer.end(notes);
  setRunning(null, wasStopped ? "Stopped." : error ? "" : "The answer is complete.");
}

function setRunning(controller, announcement) {
  const hadFocus = document.activeElement.matches("#send, #stop");
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("announcement").textContent = announcement;
  if (hadFocus) input.focus();
}

function again({ target }) {
  if (!target.matches(".again button") || !checkSettings()) return;
  const { turn, text } = failed;
  failed = null;
  turn.remove();
  input.focus();
  if (target.value === "Retry") ask(text);
  else input.value = [text, input.value].filter(Boolean).join("\n\n");
}

function submit(event) {
  event.preventDefault();
  const text = input.value;
  if (running || !text.trim() || !checkSettings()) return;
  input.value = "";
  ask(text);
}

function startOver() {
  running?.abort();
  setRunning(null, "New chat.");
  messages = [];
  failed = null;
  log.replaceChildren();
  input.focus();
}

export function startChat() {
  composer.addEventListener("submit", submit);
  input.addEventListener("keydown", (event) => {
    // An input method uses Enter to pick a word. Safari tells of that only by the key code.
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229) submit(event);
  });
  composer.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", startOver);
  log.addEventListener("click", copyCode);
  log.addEventListener("click", again);
}
