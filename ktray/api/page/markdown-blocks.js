// Markdown's blocks. Each level of nesting reads its lines once, and the levels are bounded.

import { h } from "./dom.js";
import { inline } from "./markdown-inline.js";

const MAX_DEPTH = 10; // deeper quotes and lists stay text
const MAX_COLUMNS = 64; // a browser lays out rows times columns, however few cells there are
const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const RULE = /^ {0,3}([-*_])(?: {0,3}\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])(?:[ \t]|$)/;

/** Returns each block's tree and first line. `growing` says that more may follow. */
export function blocks(lines, growing, depth = 0) {
  const source = { lines, growing, depth };
  const found = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const [tree, end] = (readerAt(source, start) ?? paragraph)(source, start);
    found.push({ tree, start });
    start = end;
  }
  return found;
}

/** A reader returns a tree and the line after it. */
function readerAt(source, at) {
  const line = source.lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [h("hr"), at + 1];
  if (source.depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (source.depth < MAX_DEPTH && ITEM.test(line)) return list;
  return alignments(source, at) ? table : null;
}

function paragraph(source, start) {
  const end = endOf(source, start, (line, at) => !isBlank(line) && !readerAt(source, at));
  const lines = source.lines.slice(start, end).map((line) => line.trim());
  return [h("p", {}, inline(lines.join("\n"), growsAt(source, end))), end];
}

function heading(source, at) {
  const [marker, hashes] = HEADING.exec(source.lines[at]);
  const text = source.lines[at].slice(marker.length).trim();
  // The page's own headings take the first two levels.
  return [h(`h${Math.min(6, hashes.length + 2)}`, {}, inline(text, growsAt(source, at + 1))), at + 1];
}

function fenced(source, start) {
  const first = source.lines[start];
  const [marker, fence] = FENCE.exec(first);
  const indent = indentOf(first);
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = endOf(source, start, (line) => !closes(line) || indentOf(line) > indent + 3);
  const code = source.lines.slice(start + 1, end).map((line) => dedent(line, indent));
  const language = first.slice(marker.length).trim().slice(0, 40);
  const copy = h("button", { type: "button", class: "copy", "aria-label": "Copy the code" });
  const caption = h("figcaption", {}, [h("span", {}, [language]), copy]);
  return [h("figure", {}, [caption, h("pre", { tabindex: 0 }, [h("code", {}, [code.join("\n")])])]), end + 1];
}

function quote(source, start) {
  const end = endOf(source, start, (line) => QUOTE.test(line));
  const lines = source.lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [h("blockquote", {}, nested(source, lines, end)), end];
}

function list(source, start) {
  const { lines } = source;
  const [, number] = ITEM.exec(lines[start]);
  const items = [];
  let at = start;
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[1] === !number && !RULE.test(lines[at]); ) {
    // Models often indent by two under "1. ", so that is enough to belong to an item.
    const inside = indentOf(lines[at]) + 2;
    const runsOn = (next) => !isBlank(lines[next - 1]) && !readerAt(source, next);
    const end = endOf(source, at, (line, next) => isBlank(line) || indentOf(line) >= inside || runsOn(next));
    const rest = lines.slice(at + 1, end);
    const indents = rest.filter((line) => !isBlank(line)).map(indentOf);
    const width = Math.min(inside - 2 + item[0].trimStart().length, indents.find((each) => each >= inside) ?? inside);
    const own = [lines[at].slice(item[0].length).trimStart(), ...rest.map((line) => dedent(line, width))];
    items.push(h("li", {}, nested(source, own, end)));
    at = end;
  }
  return [number ? h("ol", { start: Number(number) }, items) : h("ul", {}, items), at];
}

function table(source, start) {
  const columns = alignments(source, start);
  const end = endOf(source, start + 1, (line) => line.includes("|"));
  const row = (line, at, tag) => {
    const texts = cells(line);
    const grows = (column) => growsAt(source, at + 1) && column === texts.length - 1;
    // Surplus cells join the last one, so that no text is lost.
    if (texts.length > columns.length) texts.push(texts.splice(columns.length - 1).join(" | "));
    return h("tr", {}, texts.map((text, column) => h(tag, { class: columns[column] }, inline(text, grows(column)))));
  };
  const head = h("thead", {}, [row(source.lines[start], start, "th")]);
  const body = source.lines.slice(start + 2, end).map((line, index) => row(line, start + 2 + index, "td"));
  return [h("div", { class: "table", tabindex: 0 }, [h("table", {}, [head, h("tbody", {}, body)])]), end];
}

/** Of the table whose header is this line, if it is one. */
function alignments(source, at) {
  const line = source.lines[at];
  if (!line.includes("|")) return null;
  const head = cells(line);
  const isEarly = growsAt(source, at + 1) && line.startsWith("|");
  const rules = isEarly ? head.map(() => "-") : cells(source.lines[at + 1] ?? "");
  if (rules.length !== head.length || head.length > MAX_COLUMNS) return null;
  if (!rules.every((rule) => /^:?-+:?$/.test(rule))) return null;
  return rules.map((rule) => (!rule.endsWith(":") ? undefined : rule.startsWith(":") ? "center" : "right"));
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function nested(source, lines, end) {
  return blocks(lines, growsAt(source, end), source.depth + 1).map(({ tree }) => tree);
}

/** The first line after `start` that does not belong. */
function endOf({ lines }, start, belongs) {
  let end = start + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

const growsAt = ({ lines, growing }, end) => growing && end >= lines.length;
const isBlank = (line) => !line.trim();
const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

function dedent(line, columns) {
  let at = 0;
  for (; columns > 0 && (line[at] === " " || line[at] === "\t"); at++) columns -= line[at] === " " ? 1 : 4;
  return line.slice(at);
}
