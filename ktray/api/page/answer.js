// One answer: its reasoning, its text and its figures.

import { append, h, patch } from "./dom.js";
import { counted, number } from "./format.js";
import { Markdown } from "./markdown.js";

const FRAME_MS = 30;
const REST = 4; // times as long as a drawing took, so that even one huge block leaves the page responsive
const SHORTEST_TIMED = 0.05; // seconds; tokens that came in one burst say nothing about speed

export class Answer {
  content = "";
  #scroller;
  #parts;
  #reasoning;
  #text;
  #usage = null;
  #finish = null;
  #first = null; // seconds after the request, as is the next
  #last = null;
  #timer = null;
  #pause = FRAME_MS;

  constructor(parent, scroller) {
    const folded = h("details", { hidden: "" }, [h("summary", {}, ["Thinking…"]), h("div", { class: "prose" })]);
    const parts = [folded, h("div", { class: "prose text" }), h("footer")];
    this.element = append(parent, h("article", { class: "answer", "aria-label": "Answer", "aria-busy": true }, parts));
    const [details, text, footer] = this.element.children;
    this.#parts = { details, summary: details.firstChild, footer };
    this.#reasoning = new Markdown(details.lastChild);
    this.#text = new Markdown(text);
    this.#scroller = scroller;
  }

  take({ choices: [choice], usage }, seconds) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    this.#usage = usage ?? this.#usage;
    this.#finish ??= choice?.finish_reason;
    if (!content && !reasoning && !choice?.finish_reason) return;
    this.#first ??= seconds;
    this.#last = seconds;
    if (reasoning) this.#parts.details.hidden = false;
    this.#reasoning.add(reasoning ?? "");
    this.#text.add(content ?? "");
    this.content += content ?? "";
    this.#timer ??= setTimeout(() => this.#drawGrowing(), this.#pause);
  }

  /** `notes` are trees, which follow the figures. */
  end(notes) {
    clearTimeout(this.#timer);
    this.element.removeAttribute("aria-busy");
    this.#scroller.around(() => {
      this.#draw(false);
      patch(this.#parts.footer, [...this.#figures().map((figure) => h("span", {}, [figure])), ...notes]);
    });
  }

  #drawGrowing() {
    const began = performance.now();
    this.#scroller.around(() => this.#draw(true));
    this.#pause = Math.max(FRAME_MS, REST * (performance.now() - began));
    this.#timer = null;
  }

  #draw(growing) {
    const isThinking = growing && !this.content;
    patch(this.#parts.summary, [isThinking ? "Thinking…" : "Reasoning"]);
    this.#reasoning.draw(isThinking);
    this.#text.draw(growing);
  }

  #figures() {
    if (!this.#usage) return [];
    const { completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details } = this.#usage;
    const decoding = this.#last - this.#first;
    return [
      tokens > 1 && decoding >= SHORTEST_TIMED && `${number((tokens - 1) / decoding, 1)} tok/s`,
      counted(tokens, "token"),
      `first after ${number(this.#first, 2)} s`,
      `${number(details?.cached_tokens ?? 0)} of ${counted(prompt, "prompt token")} cached`,
      this.#finish === "length" && "cut off at the length limit",
    ].filter(Boolean);
  }
}
