// The selected step in full, and the strip that shows where in the run it is.

function operandLine(position, type) {
  const { role, name, bytes, writers } = buffers[position];
  const feeders = writers.filter((step) => step.index < state.step.index).slice(-3);
  const origin = name === undefined ? role : `${role} ${shorten(name, 200)}`;
  const place = html("span", { class: "muted" }, bytes > 0 && `${size(bytes)}, `, `${origin} `);
  return [type && html("div", { class: "mono" }, type), place, feeders.map((step) => [stepLink(step), " "])];
}

function timing(step) {
  const figures = [
    ["Time", `${time(step.seconds)} (${percent(step.seconds / totalSeconds)} of the run)`],
    ["Arithmetic limit", time(step.arithmeticSeconds)],
    ["Memory limit", time(step.memorySeconds)],
    ["Operations", `${work(step.flops)} at ${work(step.flops / step.seconds)}/s`],
    ["Bytes", `${size(step.bytes)} at ${traffic(step.bytes / step.seconds)}`],
  ];
  return [
    html("p", {}, html("b", {}, percent(step.share)), ` of the ${boundBy(step)} limit`),
    bar(step, step.seconds, atLimit(step), step.seconds),
    html(
      "dl",
      {},
      figures.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
    ),
  ];
}

function showDetails() {
  const { step } = state;
  const panel = byId("details");
  if (!step) return show(panel, html("p", { class: "muted" }, "This run has no steps."));
  const part = (title, contents) => contents && [html("h3", {}, title), contents];
  const listed = (items, render) => items.length > 0 && longList(items, render, 12);
  const operands = (positions, types) => listed([...positions.keys()], (at) => operandLine(positions[at], types[at]));
  const openSource = html(
    "button",
    { class: "link", onclick: () => change("view", { view: "Kernels" }) },
    "Show the code",
  );
  const hadFocus = panel.contains(document.activeElement);
  show(
    panel,
    html("h2", { "aria-live": "polite" }, dot(step), `#${step.index} ${step.title}`),
    roofline && step.engine === "fallback" && html("p", { class: "bad" }, "This step has no kernel."),
    html("p", { class: "muted" }, step.kernel, " ", step.sources.length > 0 && openSource),
    step.operation !== step.name && html("pre", {}, step.operation),
    part(
      "Why it takes this long",
      listed(diagnose(step), (reason) => reason),
    ),
    part("Against the machine", step.seconds > 0 && timing(step)),
    part(
      "Nodes of the model",
      listed(step.nodes, (node) => html("span", { class: "mono" }, shorten(node, 2000))),
    ),
    part("Reads", operands(step.reads, step.inputs)),
    part("Writes", operands(step.writes, step.outputs)),
    part("Read by", listed(readersOf(step), stepLink)),
    part(
      "Fusions declined",
      listed(step.declined, ({ action, reason }) => [html("b", {}, action), `: ${reason}`]),
    ),
  );
  if (hadFocus) panel.focus();
}

const timeline = (() => {
  const canvas = byId("timeline").firstElementChild;
  const weight = (step) => (totalSeconds ? (step.seconds ?? 0) / totalSeconds : 1 / steps.length);
  const starts = [0];
  for (const step of steps) starts.push(starts.at(-1) + weight(step));
  const stepAt = ({ offsetX }) => steps.find((step) => starts[step.index + 1] * canvas.clientWidth > offsetX);
  const listeners = {
    onclick: (event) => select(stepAt(event)),
    onpointermove: (event) => tip(event, stepAt(event) && stepTip(stepAt(event))),
    onpointerleave: (event) => tip(event),
  };
  fill(canvas, listeners, []);
  return () => {
    const { pen, width, height, color } = surface(canvas);
    for (const step of steps) {
      const wide = weight(step) * width;
      Object.assign(pen, { fillStyle: color(step.family), globalAlpha: matches(step) ? 1 : 0.15 });
      pen.fillRect(starts[step.index] * width, 0, wide - (wide > 3), height - 6);
    }
    Object.assign(pen, { fillStyle: color("text"), globalAlpha: 1 });
    if (state.step)
      pen.fillRect(starts[state.step.index] * width, height - 4, Math.max(weight(state.step) * width, 4), 3);
  };
})();
