// Emphasis, code and links, in one pass. Open marks wait on a stack of bounded depth, which keeps that pass linear.

import { h } from "./dom.js";

const MAX_DEPTH = 12;
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<?https?:\/\//g;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\)){0,2048})(?: "[^"\n]{0,256}")?(\)|$)/y;
const ADDRESS = /[^\s<>`"]*/y;
const WORD = /[\p{L}\p{N}]/u;
const SCHEMES = ["http:", "https:", "mailto:"];

/** If more may follow (`growing`), what is still open is shown as though it ended here. */
export function inline(text, growing) {
  return new Reader(text, growing).read();
}

class Reader {
  constructor(text, growing) {
    this.text = text;
    this.growing = growing;
    this.at = 0;
    this.frames = [{ mark: "", children: [] }];
  }

  get top() {
    return this.frames.at(-1);
  }

  read() {
    for (let found; (found = this.match(MARK)); ) {
      const [mark] = found;
      this.add(this.text.slice(this.at, found.index));
      this.at = found.index + mark.length;
      if (mark[0] === "\\") this.add(mark[1]);
      else if (mark[0] === "`") this.code(mark);
      else if (mark.endsWith("[")) this.open({ mark, isBracket: true });
      else if (mark === "]") this.closeBracket();
      else if (mark.endsWith("/")) this.address(mark);
      else this.emphasis(mark);
    }
    this.add(this.text.slice(this.at));
    while (this.frames.length > 1) {
      if (this.growing && this.top.startsWord) this.wrap(this.top.mark.length);
      else this.giveUp();
    }
    return this.top.children;
  }

  match(pattern) {
    pattern.lastIndex = this.at;
    return pattern.exec(this.text);
  }

  add(node) {
    const { children } = this.top;
    if (typeof node === "string" && typeof children.at(-1) === "string") children[children.length - 1] += node;
    else if (node) children.push(node);
  }

  open(frame) {
    if (this.frames.length > MAX_DEPTH) this.add(frame.mark);
    else this.frames.push({ ...frame, children: [] });
  }

  /** The innermost mark turns out to be text. */
  giveUp() {
    const { mark, children } = this.frames.pop();
    this.add(mark);
    for (const child of children) this.add(child);
  }

  /** Makes the innermost frame that passes `test` the top one, if there is one. */
  reach(test) {
    const frame = this.frames.findLast(test);
    while (frame && this.top !== frame) this.giveUp();
    return frame;
  }

  code(mark) {
    // Knowing where each length last occurs spares a search to the end for every run that has no partner.
    this.lastRun ??= new Map(Array.from(this.text.matchAll(/`+/g), (run) => [run[0].length, run.index]));
    const isClosed = this.lastRun.get(mark.length) >= this.at;
    if (!isClosed && !this.growing) return this.add(mark);
    const start = this.at;
    let end = this.text.length;
    for (let run; isClosed && (run = this.match(/`+/g)); ) {
      this.at = run.index + run[0].length;
      end = run.index;
      if (run[0] === mark) break;
    }
    if (!isClosed) this.at = end;
    const code = this.text.slice(start, end);
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    if (code) this.add(h("code", {}, [isPadded ? code.slice(1, -1) : code]));
  }

  emphasis(mark) {
    const before = this.text[this.at - mark.length - 1] ?? " ";
    const after = this.text[this.at] ?? " ";
    const [endsWord, startsWord] = [!WORD.test(after), !WORD.test(before)];
    // Only a double star works inside a word: snake_case and 2*3*4 are far likelier than emphasis.
    const anywhere = mark.startsWith("**");
    if (mark.length > 3 || (mark[0] === "~" && mark.length !== 2)) return this.add(mark);
    if (this.growing && this.at === this.text.length) return; // it may be half of a mark, and all close here anyway
    if (before.trim() && (endsWord || anywhere)) {
      const fits = (frame) => (endsWord ? frame.mark[0] === mark[0] : frame.mark.startsWith("**"));
      while (mark && this.reach(fits)) {
        const width = Math.min(mark.length, this.top.mark.length);
        this.wrap(width);
        mark = mark.slice(width);
      }
    }
    if (!mark) return;
    if (after.trim() && (startsWord || anywhere)) this.open({ mark, startsWord });
    else this.add(mark);
  }

  /** Closes so many characters of the innermost mark. */
  wrap(width) {
    const frame = this.frames.pop();
    const inner = width === 3 ? [h("em", {}, frame.children)] : frame.children;
    if (width < frame.mark.length) this.open({ ...frame, mark: frame.mark.slice(width) });
    this.add(h(frame.mark[0] === "~" ? "del" : width === 1 ? "em" : "strong", {}, inner));
  }

  /** An image becomes a link, since loading it would tell another host what the model wrote. */
  closeBracket() {
    const frame = this.reach(({ isBracket }) => isBracket);
    const target = frame && !frame.holdsLink && this.match(TARGET);
    if (!target || !(target[2] || this.growing)) {
      if (frame) this.giveUp();
      return this.add("]");
    }
    this.at += target[0].length;
    const { children } = this.frames.pop();
    const anchor = target[2] && link(target[1], children.length ? children : [target[1]]);
    for (const node of anchor ? [anchor] : children) this.add(node);
    if (target[2] && !anchor) this.add(` ${target[0]}`);
    for (const outer of this.frames) outer.holdsLink = true;
  }

  address(mark) {
    if (this.frames.some(({ isBracket }) => isBracket)) return this.add(mark);
    const [rest] = this.match(ADDRESS);
    const isAngled = mark[0] === "<" && this.text[this.at + rest.length] === ">";
    const punctuation = rest.includes("(") ? ".,:;!?'*_~" : ".,:;!?'*_~)";
    let length = rest.length;
    while (!isAngled && length && punctuation.includes(rest[length - 1])) length--;
    const address = mark.replace("<", "") + rest.slice(0, length);
    this.at += length + isAngled;
    if (mark[0] === "<" && !isAngled) this.add("<");
    this.add(link(address, [address]) ?? address);
  }
}

function link(address, children) {
  if (!URL.canParse(address)) return null;
  const { protocol, href } = new URL(address);
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return SCHEMES.includes(protocol) ? h("a", attributes, children) : null;
}
