// Why a step takes the time that it does: what its measurements show, and the causes that its shapes suggest.

/** A step that reaches this share of its limit has little to gain from a better kernel. */
const NEAR_LIMIT = 0.7;
/** Starting a step, and waiting for its threads or its launch, takes a good part of this many seconds. */
const BRIEF = 10e-6;
/** A side of a matmul that is shorter leaves part of each micro-kernel empty, or gives each value few uses. */
const SHORT_SIDE = 32;
const COSTLY_FUNCTIONS = /\b(exp|log|erf|gelu\w*|sigmoid|silu|softplus|pow|a?(?:sin|cos|tan)h?)\(/g;

const lengthsOf = (type) => (type.match(/\[(.*)\]/)?.[1] ?? "").split(",").map(Number);

function limitReason(step) {
  const reached = `It runs at ${percent(step.share)} of the ${boundBy(step)} limit`;
  if (boundBy(step) === "arithmetic")
    return `${reached}, on ${work(step.flops)}. Only less work or a lower precision would make it much faster.`;
  if (step.weightBytes > step.bytes / 2 && step.flops > 0)
    return `${reached}: it reads ${size(step.weightBytes)} of weights, and does only ${digits(step.flops / step.bytes)}
      operations for each byte. A larger batch or quantized weights would help.`;
  return `${reached}: it moves ${size(step.bytes)}, and computes little with them.`;
}

/** What may hold a step below its limit. Each gives a sentence, or nothing. */
const CAUSES = [
  (step) =>
    step.seconds < BRIEF && "It is so brief that starting it, and waiting for it to end, take much of its time.",
  (step) => {
    if (!/matmul/.test(step.name) || !step.inputs.length) return;
    const [result, operand] = [lengthsOf(step.outputs[0]), lengthsOf(step.inputs[0])];
    const sides = { M: result.at(-2) ?? 1, N: result.at(-1), K: operand.at(-1) };
    const short = Object.entries(sides).filter(([, length]) => length < SHORT_SIDE);
    const listed = short.map(([side, length]) => `${side} = ${length}`).join(", ");
    return short.length > 0 && `Its matrices are narrow (${listed}), so each value that it loads gets few uses.`;
  },
  (step) => {
    const names = distinct([...step.operation.matchAll(COSTLY_FUNCTIONS)].map(([, name]) => name));
    if (/^(attention|softmax|log_softmax)/.test(step.name)) names.push("exp");
    const listed = distinct(names).join(", ");
    return listed && `It computes ${listed}, which takes tens of instructions for each element. The limit allows one.`;
  },
  (step) =>
    /^(normal|softmax|log_softmax)/.test(step.name) &&
    "It passes over each row more than once, and the limit allows one pass.",
  (step) =>
    step.family === "convolution" &&
    step.flops / step.bytes < SHORT_SIDE &&
    `It does only ${digits(step.flops / step.bytes)} operations for each byte, as a pool or a convolution with few
      channels in a group does, so gathering its windows costs as much as the arithmetic.`,
  (step) =>
    (step.family === "sparse" || /^(gather|scatter)/.test(step.name)) &&
    "It follows indices, so it does not read memory in order, as the limit's pass does.",
  (step) =>
    /^(copy|transpose|concat|pad)/.test(step.name) &&
    "It only rearranges data that no neighboring step could read or write in place.",
];

/** Sentences, the most important first. A step that was not timed has none. */
function diagnose(step) {
  if (!roofline || !(step.seconds > 0)) return [];
  if (step.engine === "fallback") return ["There is no kernel for this step, so the reference interpreter runs it."];
  if (step.engine === "host")
    return ["The host runs this step. Its time includes that of any loop body or branch in it."];
  if (step.share >= NEAR_LIMIT) return [limitReason(step)];
  const causes = CAUSES.map((cause) => cause(step)).filter(Boolean);
  const loss = `It takes ${time(step.seconds - step.limit)} more than its ${boundBy(step)} limit of ${time(step.limit)}`;
  if (causes.length) return [`${loss}, and its operation and shapes suggest why.`, ...causes];
  return [`${loss}.`, "Its shapes show no cause: the kernel, or other work on the machine, is to blame."];
}

/** The kinds of step that take the most time, each with the reasons for its slowest. */
function diagnosisList(shown) {
  const cost = (group) => sum(group, (step) => step.seconds);
  const kinds = groupBy(shown, (step) => `${step.operation}\n${step.inputs}`).sort((a, b) => cost(b) - cost(a));
  const entry = (group) => {
    const step = group.reduce((slower, other) => (other.seconds > slower.seconds ? other : slower));
    const others = group.length > 1 ? ` and ${count(group.length - 1)} like it` : "";
    const share = html("span", { class: "muted" }, `${others}, ${percent(cost(group) / totalSeconds)} of the run. `);
    return html("li", {}, dot(step), stepLink(step), share, diagnose(step).join(" "));
  };
  return html("ul", { class: "reasons" }, kinds.slice(0, 6).map(entry));
}
