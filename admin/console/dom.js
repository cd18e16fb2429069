// Building elements and wording numbers. Strings only ever become text nodes, never markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "circle", "text"]);
export const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
export const UNKNOWN = "—";

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

const isPresent = (value) => value != null && value !== false;

/** `element("td.number", {title}, ...children)`. What is null or false is left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) made.setAttribute(name, value);
  }
  made.append(...children.flat(Infinity).filter(isPresent));
  return made;
}

/** Changes only what differs, so that focus and selected text outlive a poll. */
export function patch(parent, ...children) {
  const wanted = children.flat(Infinity).filter(isPresent);
  const present = [...parent.childNodes];
  wanted.forEach((child, index) => {
    const [old, next] = [present[index], child instanceof Node ? child : new Text(child)];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName || old.dataset?.key !== next.dataset?.key) old.replaceWith(next);
    else if (old.isEqualNode(next)) return;
    else if (old instanceof Text) old.data = next.data;
    else {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) old.setAttribute(name, value);
      patch(old, [...next.childNodes]);
    }
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

/** Three digits, or four from 1000 on. */
const rounded = (value) => String(Number(value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0)));

export function size(bytes) {
  if (bytes == null) return UNKNOWN;
  const power = Math.max(0, Math.floor(Math.log2(bytes) / 10));
  return `${power ? rounded(bytes / 1024 ** power) : Math.round(bytes)} ${UNITS[power]}`;
}

export const rate = (bytes) => (bytes == null ? UNKNOWN : `${size(bytes)}/s`);
export const count = (number) => (number == null ? UNKNOWN : Math.round(number).toLocaleString("en"));
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clock = (ms) => new Date(ms).toLocaleTimeString("en-GB");

export function latency(ns) {
  if (ns == null) return UNKNOWN;
  if (ns >= 1e9) return `${rounded(ns / 1e9)} s`;
  return ns >= 1e6 ? `${rounded(ns / 1e6)} ms` : `${rounded(ns / 1e3)} µs`;
}

export function span(ms) {
  const [unit, name] = [[864e5, "d"], [36e5, "h"], [6e4, "min"]].find(([unit]) => ms >= 2 * unit) ?? [1e3, "s"];
  return `${Math.floor(ms / unit)} ${name}`;
}

/** A tone is good, warn, bad or plain. */
export const badge = ([tone, text]) => element(`span.badge.${tone}`, text);

/** Without a tone, it warns as it fills. */
export function bar(part, whole, tone) {
  const percent = whole ? Math.min(100, (100 * part) / whole) : 0;
  tone ??= percent >= 95 ? "bad" : percent >= 85 ? "warn" : "plain";
  return element(
    `svg.bar.${tone}`,
    { role: "img", "aria-label": `${Math.round(percent)}%` },
    element("rect", { width: `${percent}%`, height: "100%" }),
  );
}

export const stacked = (main, note) => element("div", element("strong", main), note && element("small", note));
export const empty = (title, advice) => element("p.empty", element("strong", title), advice);

/** A column is `[heading, cell(item), class]`. In a narrow window a row becomes a list of its cells. */
export function table(label, columns, items, key) {
  const heading = ([text, , kind]) => element("th", { scope: "col", class: kind }, element("span", text));
  const row = (item) =>
    element(
      "tr",
      { "data-key": key(item) },
      columns.map(([text, cell, kind]) => element("td", { class: kind, "data-label": text }, cell(item))),
    );
  return element(
    "table",
    { "aria-label": label },
    element("thead", element("tr", columns.map(heading))),
    element("tbody", items.map(row)),
  );
}

let toastTimer;

export function toast(text) {
  $("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), 4000);
}

/** Runs one submission at a time, and shows in the form why one failed. */
export function onSubmit(form, work) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.hasAttribute("aria-busy")) return;
    const alert = $("[role=alert]", form);
    alert.replaceChildren();
    form.setAttribute("aria-busy", "true");
    try {
      await work(form.elements);
    } catch (problem) {
      if (form.checkVisibility()) alert.textContent = problem.message;
      else toast(problem.message);
    } finally {
      form.removeAttribute("aria-busy");
    }
  });
}
