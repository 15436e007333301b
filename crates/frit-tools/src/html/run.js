// The run that the page is about, what follows from it, and what is selected.

const run = JSON.parse(byId("data").textContent, (key, value) =>
  typeof value === "string" && key !== "source" ? visible(value) : value,
);
const { steps, buffers, roofline } = run;

/** Each color's operators, by the start of their names. The first match counts. */
const FAMILIES = [
  ["sparse", /^(aggregate|segment|message|sort_?edges|entry)/],
  ["product", /matmul|^layers/],
  ["convolution", /^(conv|pool)/],
  ["attention", /^attention/],
  ["rows", /^(normal|softmax|log_softmax|reduce|arg|scan|top)/],
  ["elementwise", /^map/],
];

for (const buffer of buffers) Object.assign(buffer, { writers: [], readers: [] });
steps.forEach((step, index) => {
  const [name] = step.operation.split(/[ {(]/);
  const family = step.engine === "host" ? "host" : (FAMILIES.find(([, names]) => names.test(name))?.[0] ?? "movement");
  const limit = step.seconds === null ? null : Math.max(step.arithmeticSeconds, step.memorySeconds);
  const fused = step.operation.includes(" then {") ? " + map" : "";
  Object.assign(step, { index, name, family, limit, title: name + fused });
  step.share = step.seconds ? limit / step.seconds : NaN;
  for (const buffer of new Set(step.reads)) buffers[buffer].readers.push(step);
  for (const buffer of new Set(step.writes)) buffers[buffer].writers.push(step);
  const words = [step.operation, step.kernel, step.engine, step.inputs, step.outputs, step.nodes];
  step.text = words.flat().join("\n").toLowerCase();
});

const distinct = (items) => [...new Set(items)];
const feedersOf = (step) =>
  distinct(step.reads.flatMap((buffer) => buffers[buffer].writers)).filter((other) => other.index < step.index);
const readersOf = (step) =>
  distinct(step.writes.flatMap((buffer) => buffers[buffer].readers)).filter((other) => other.index > step.index);

const stepOfNode = new Map(steps.flatMap((step) => step.nodes.map((node) => [node, step])));
for (const step of steps) step.declined = [];
for (const fusion of run.fusions) {
  fusion.steps = [...new Set(fusion.nodes.map((node) => stepOfNode.get(node)).filter(Boolean))];
  fusion.text = [fusion.kind, fusion.action, fusion.reason, ...fusion.nodes].join("\n").toLowerCase();
  if (!fusion.taken) for (const step of fusion.steps) step.declined.push(fusion);
}

/** A step inside a loop or a branch has no time of its own: that of the step around it holds it. */
const timed = steps.filter((step) => step.seconds !== null);
const totalSeconds = sum(timed, (step) => step.seconds);
const slowest = most(timed, (step) => step.seconds);
/** The time that a step would take at the machine's limit, or its own if it beats that. */
const atLimit = (step) => Math.min(step.limit ?? 0, step.seconds ?? 0);
const boundBy = (step) => (step.arithmeticSeconds >= step.memorySeconds ? "arithmetic" : "memory");

const state = {
  /** The selected step. */
  step: timed.find((step) => step.seconds === slowest) ?? steps[0],
  /** What is searched for. Something matches if it has every word. */
  words: [],
  /** The views, by name. Each has an `element`, and `update(cause)`, which is called while it is shown. */
  views: {},
  view: "",
  /** Called with what changed: "view", "step", "search" or "look". */
  listeners: [],
};

const matches = (item) => state.words.every((word) => item.text.includes(word));

function change(cause, values) {
  Object.assign(state, values);
  for (const listener of state.listeners) listener(cause);
}

const select = (step) => step && change("step", { step });

function search(text) {
  byId("search").value = text;
  change("search", { words: text.toLowerCase().split(/\s+/).filter(Boolean) });
}

const hue = (step) => `--hue: var(--${step.engine === "fallback" && roofline ? "bad" : step.family})`;
const dot = (step) => html("span", { class: "dot", style: hue(step) });
const stepLink = (step) =>
  html("button", { class: "link", onclick: () => select(step) }, `#${step.index} ${step.title}`);
const stepTip = (step) => [
  `#${step.index} ${step.title}  ${time(step.seconds)}`,
  step.outputs.join(", "),
  ...step.nodes.slice(0, 3),
];

/** A pale bar for a time, and a solid one for the part of it that the machine's limit accounts for. */
function bar(step, seconds, limit, scale) {
  const part = (amount) => html("i", { style: `width: ${(100 * amount) / scale}%` });
  return html("div", { class: "bar", style: hue(step) }, seconds > 0 && [part(seconds), part(limit)]);
}
