// Building elements, and printing numbers. Strings only ever become text nodes or attribute values.

const byId = (id) => document.getElementById(id);

/** Shows the control characters and direction marks with which a name could hide or reorder the text around it. */
const visible = (text) =>
  text.replace(/[\p{Cc}\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** An element. An attribute whose value is a function, such as `onclick`, is a listener. */
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function show(parent, ...children) {
  parent.replaceChildren();
  fill(parent, {}, children);
}

/** A list that shows its first items, and more on request. */
function longList(items, render, page = 40) {
  const list = html("ul");
  const extend = (start) => {
    const rest = items.length - start - page;
    fill(
      list,
      {},
      items.slice(start, start + page).map((item) => html("li", {}, render(item))),
    );
    if (rest <= 0) return;
    const onclick = () => {
      more.remove();
      extend(start + page);
      list.children[start + page].querySelector("button")?.focus();
    };
    const more = html("li", {}, html("button", { class: "link", onclick }, `${count(rest)} more`));
    list.append(more);
  };
  extend(0);
  return list;
}

/** A canvas's context, cleared and scaled to CSS pixels, with its size and the theme's colors. */
function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const [pen, style, known] = [canvas.getContext("2d"), getComputedStyle(canvas), {}];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${style.fontFamily}`;
  return { pen, width, height, color: (name) => (known[name] ??= style.getPropertyValue(`--${name}`)) };
}

/** Shows these lines beside the pointer, or hides the tip if there are none. */
function tip(event, lines) {
  const element = byId("tip");
  element.hidden = !lines;
  if (!lines) return;
  show(
    element,
    lines.map((line, at) => html("div", { class: at ? "clip muted" : "clip" }, line)),
  );
  element.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - element.offsetWidth - 8))}px`;
  element.style.top = `${Math.min(event.clientY + 16, innerHeight - element.offsetHeight - 8)}px`;
}

const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const most = (items, amount) => items.reduce((largest, item) => Math.max(largest, amount(item)), 0);
const least = (items, amount) => items.reduce((smallest, item) => Math.min(smallest, amount(item)), Infinity);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) (groups.get(key(item)) ?? groups.set(key(item), []).get(key(item))).push(item);
  return [...groups.values()];
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const digits = (number) => (Math.abs(number) >= 999.5 ? count(Math.round(number)) : String(+number.toPrecision(3)));
const percent = (share) => (Number.isFinite(share) ? `${(share * 100).toFixed(share < 0.0995 ? 1 : 0)}%` : "");

function scaled(amount, base, units) {
  const power = clamp(Math.floor(Math.log2(Math.abs(amount)) / Math.log2(base)), 0, units.length - 1);
  return Number.isFinite(amount) ? `${digits(amount / base ** power)} ${units[power]}` : "";
}

const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const time = (seconds) => (seconds === null ? "" : scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]));
const work = (flops) => scaled(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const traffic = (bytes) => scaled(bytes, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]);

const zoomButtons = (zoom) => [
  html("button", { onclick: () => zoom(1 / 1.5), "aria-label": "Zoom out" }, "−"),
  html("button", { onclick: () => zoom(1.5), "aria-label": "Zoom in" }, "+"),
];
