// Markdown that arrives in pieces.

import { patch } from "./dom.js";
import { blocks } from "./markdown-blocks.js";

// An unfinished line of nothing but markers could become a fence, a rule, an item or a table, so it waits.
const UNDECIDED = /^[\s>|:`~#*_+-]*(\d{1,3}[.)]? ?)?$/;
// The last block may yet turn out to belong to the one before it, as a "2" that becomes "2." does.
const OPEN_BLOCKS = 2;

export class Markdown {
  #root;
  #tail = ""; // the text of the open blocks; earlier ones are never read or touched again
  #firstOpen = null;

  constructor(root) {
    this.#root = root;
  }

  add(text) {
    this.#tail += text;
  }

  draw(growing) {
    const lines = this.#tail.split("\n");
    const decided = growing && UNDECIDED.test(lines.at(-1)) ? lines.slice(0, -1) : lines;
    const found = blocks(decided.map((line) => line.replace(/\r$/, "")), growing);
    const nodes = patch(this.#root, found.map(({ tree }) => tree), this.#firstOpen);
    const closed = Math.max(0, found.length - OPEN_BLOCKS);
    this.#firstOpen = nodes[closed] ?? null;
    if (closed) this.#tail = lines.slice(found[closed].start).join("\n");
  }
}
