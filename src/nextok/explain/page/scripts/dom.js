// Building elements. Text only ever becomes text nodes, so a model's output cannot be markup.

const SVG_TAGS = new Set(["svg", "path"]);

/** Attributes named on… are listeners, and those named --… are CSS variables. */
function el(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

function classes(...names) {
  return names.filter(Boolean).join(" ");
}

/** A card with a title and a sentence on what it means. */
function panel(name, ...children) {
  return el(
    "section",
    { class: "panel", "data-panel": name },
    el("h2", { tabindex: -1, "data-key": `${name}-title` }, t(`${name}.title`)),
    note(t(`${name}.note`)),
    children,
  );
}

function note(...children) {
  return el("p", { class: "note" }, children);
}

/** A redraw keeps the focus, and how far each element is scrolled, by its key. */
function scrolling(key, content) {
  return el("div", { class: "scroll", "data-key": key }, content);
}

/** Claims a key that has no modifier, so that neither the browser nor the stepper acts on it. */
function takes(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return false;
  event.preventDefault();
  event.stopPropagation();
  return true;
}

/** `choices` are pairs of a value and its label. */
function chooser(key, label, choices, current, choose) {
  const select = el(
    "select",
    { "data-key": key, onchange: () => choose(choices[select.selectedIndex][0]) },
    choices.map(([value, text]) => el("option", { selected: value === current }, text)),
  );
  return el("label", {}, label, select);
}

function headings(...labels) {
  return el(
    "thead",
    {},
    el(
      "tr",
      {},
      labels.flat().map((label) => el("th", {}, label)),
    ),
  );
}
