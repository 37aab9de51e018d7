// Building and updating the page. Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "circle", "text", "svg-a"]);
// The reader's doing, which a refresh must not undo.
const KEPT_ATTRIBUTES = new Set(["open", "tabindex"]);

const present = (value) => value !== null && value !== undefined && value !== false;

/** `h("p.note", {title: "t"}, "text", [more])`. Null and false are left out, as children and as attributes. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg-", ""))
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (present(value)) element.setAttribute(name, value);
    }
  }
  for (const child of children.flat(Infinity)) {
    if (present(child)) element.append(child);
  }
  return element;
}

/** Makes `old` like `fresh` in place, so that focus, selection and scrolling survive a refresh. */
export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (KEPT_ATTRIBUTES.has(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const had = [...old.childNodes];
  const wanted = [...fresh.childNodes];
  for (const [index, child] of wanted.entries()) {
    if (had[index]) morph(had[index], child);
    else old.append(child);
  }
  for (const extra of had.slice(wanted.length)) extra.remove();
}
