// Trees of plain objects, and the one place where they become DOM nodes. A string only ever becomes a text node.

/** `children` may hold strings and trees, and `false` or `null` for what is absent. */
export function h(tag, attributes = {}, children = []) {
  return { tag, attributes, children: children.filter(Boolean) };
}

export const byId = (id) => document.getElementById(id);

const shown = new WeakMap();

/**
 * Makes the nodes from `node` to the end of `parent` show `trees`, and returns them.
 * What is unchanged stays in place, so selections, focus and scroll positions survive.
 */
export function patch(parent, trees, node = parent.firstChild) {
  const nodes = trees.filter(Boolean).map((tree) => {
    const isText = typeof tree === "string";
    let own = node;
    node = node?.nextSibling ?? null;
    if (own?.nodeName.toLowerCase() !== (isText ? "#text" : tree.tag)) {
      own?.remove();
      own = parent.insertBefore(isText ? new Text() : document.createElement(tree.tag), node);
    }
    (isText ? patchText : patchElement)(own, tree);
    return own;
  });
  while (node) {
    const stale = node;
    node = node.nextSibling;
    stale.remove();
  }
  return nodes;
}

export function append(parent, tree) {
  return patch(parent, [tree], null)[0];
}

function patchText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function patchElement(element, { attributes, children }) {
  const before = shown.get(element) ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (value === before[name]) continue;
    // The content security policy refuses the style attribute, but not the object.
    if (name === "style") element.style.cssText = value ?? "";
    else if (value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
  shown.set(element, attributes);
  patch(element, children);
}
