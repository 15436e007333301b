// Where the time goes, and how far it is from the machine's limit.

const card = (kind, title, note, ...contents) =>
  html("div", { class: `card ${kind}` }, html("h2", {}, title), html("p", {}, note), contents);

/** Each column is a heading, a width and a class. */
function table(columns, rows) {
  const heading = ([title, width, kind]) =>
    html("th", { class: kind === "number" ? kind : null, style: `width: ${width}` }, title);
  const cells = (row) => row.map((cell, at) => html("td", { class: columns[at][2] }, cell));
  return html(
    "table",
    {},
    html("tr", {}, columns.map(heading)),
    rows.map((row) => html("tr", {}, cells(row))),
  );
}

function operatorTable(shown) {
  const totals = groupBy(shown, (step) => step.name).map((group) => ({
    group,
    seconds: sum(group, (step) => step.seconds ?? 0),
    limit: sum(group, atLimit),
  }));
  totals.sort((a, b) => b.seconds - a.seconds || b.group.length - a.group.length);
  const row = ({ group, seconds, limit }) => [
    [dot(group[0]), group[0].name],
    count(group.length),
    bar(group[0], seconds, limit, totals[0].seconds),
    seconds > 0 && time(seconds),
    percent(seconds / totalSeconds),
    percent(limit / seconds),
  ];
  const columns = [
    ["Operator", "25%", "clip"],
    ["Steps", "50px", "number"],
    ["", "auto"],
    ["Time", "70px", "number"],
    ["Of run", "56px", "number"],
    ["Of limit", "62px", "number"],
  ];
  return table(columns, totals.map(row));
}

/** Steps that differ only in their weights are one row, as the layers of a network are. */
function gapTable(shown) {
  const gap = (step) => step.seconds - atLimit(step);
  const groups = groupBy(shown, (step) => [step.operation, step.inputs, step.outputs].join("\n"))
    .map((group) => ({ group, lost: sum(group, gap), seconds: sum(group, (step) => step.seconds) }))
    .sort((a, b) => b.lost - a.lost)
    .slice(0, 8);
  const scale = most(groups, ({ seconds }) => seconds);
  const row = ({ group, group: [step], lost, seconds }) => [
    [dot(step), stepLink(step)],
    count(group.length),
    step.inputs.join(" "),
    bar(step, seconds, seconds - lost, scale),
    time(lost),
    boundBy(step),
  ];
  const columns = [
    ["Step", "23%", "clip"],
    ["Alike", "50px", "number"],
    ["Reads", "auto", "clip mono muted"],
    ["", "18%"],
    ["Over limit", "78px", "number"],
    ["Limit", "82px", "muted"],
  ];
  return table(columns, groups.map(row));
}

function rooflineChart(shown) {
  const [WIDTH, HEIGHT, LEFT, BOTTOM, MOST_POINTS] = [480, 290, 44, 36, 600];
  const points = shown.filter((step) => step.flops > 0 && step.bytes > 0 && step.seconds > 0);
  points.sort((a, b) => b.seconds - a.seconds).splice(MOST_POINTS);
  const [intensity, speed] = [(step) => step.flops / step.bytes, (step) => step.flops / step.seconds];
  const [memory, cache] = [roofline.bandwidth.at(-1)[1], most(roofline.bandwidth, ([, rate]) => rate)];
  const axis = (low, high, start, end) => {
    const [from, to] = [Math.log10(low), Math.log10(high)];
    const place = (value) => start + ((Math.log10(value) - from) / (to - from)) * (end - start);
    const ticks = Array.from({ length: Math.floor(to) - Math.ceil(from) + 1 }, (_, at) => 10 ** (Math.ceil(from) + at));
    return Object.assign(place, { low, high, ticks });
  };
  const leftmost = Math.min(least(points, intensity), roofline.flops / cache / 4) / 2;
  const x = axis(leftmost, Math.max(most(points, intensity), roofline.flops / memory) * 3, LEFT, WIDTH - 8);
  const lowest = Math.min(least(points, speed), leftmost * memory) / 1.5;
  const y = axis(lowest, Math.max(most(points, speed), roofline.flops) * 2.5, HEIGHT - BOTTOM, 14);

  const label = (left, top, anchor, text) => svg("text", { x: left, y: top, "text-anchor": anchor }, text);
  const roof = (rate, kind) =>
    svg("path", {
      class: kind,
      d: `M${LEFT} ${y(x.low * rate)}L${x(roofline.flops / rate)} ${y(roofline.flops)}H${WIDTH - 8}`,
    });
  const point = (step) =>
    svg("circle", {
      cx: x(intensity(step)),
      cy: y(speed(step)),
      r: 2.5 + 5 * Math.sqrt(step.seconds / slowest),
      style: hue(step),
      onclick: () => select(step),
      onpointermove: (event) => tip(event, stepTip(step)),
      onpointerleave: (event) => tip(event),
    });
  return svg(
    "svg",
    { class: "roofline", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Speed against intensity" },
    x.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${x(tick)} 14V${HEIGHT - BOTTOM}` }),
      label(x(tick), HEIGHT - BOTTOM + 15, "middle", digits(tick)),
    ]),
    y.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${LEFT} ${y(tick)}H${WIDTH - 8}` }),
      label(LEFT - 6, y(tick) + 4, "end", scaled(tick, 1000, ["", "k", "M", "G", "T", "P"])),
    ]),
    label(0, 9, "start", "FLOP/s"),
    label(WIDTH - 8, HEIGHT - 4, "end", "FLOP for each byte"),
    [roof(cache, "roof cached"), roof(memory, "roof")],
    points.map(point),
  );
}

state.views.Overview = {
  element: html("div", { class: "scroll", tabindex: 0 }),
  update(cause) {
    if (cause === "step" || cause === "look") return;
    const shown = (roofline ? timed : steps).filter(matches);
    if (!shown.length) return show(this.element, html("p", { class: "empty" }, "No step matches."));
    if (!roofline) {
      const untimed = card("", "Operators", "The reference interpreter does not time its steps.", operatorTable(shown));
      return show(this.element, html("div", { class: "cards" }, untimed));
    }
    const [cache, memory] = [most(roofline.bandwidth, ([, rate]) => rate), roofline.bandwidth.at(-1)[1]];
    const limits = `Measured here: ${work(roofline.flops)}/s, ${traffic(memory)} from memory`;
    const caches = cache > memory ? `, and up to ${traffic(cache)} from the caches (dashed).` : ".";
    const method = `A step's limit is the longer of two times: its operations at the rate of the fastest dense product,
      and its bytes at the rate of a plain pass over as many. Winograd's method, packed weights and products of bytes can
      beat it. Steps are timed one at a time, so their sum differs from what frit bench measures.`;
    const cards = [
      card(
        "",
        "Time by operator",
        "The solid part of a bar is what the machine's limit accounts for.",
        operatorTable(shown),
      ),
      card("", "Roofline", limits + caches, rooflineChart(shown)),
      card("wide", "Why the slowest steps are slow", "From their times, work and shapes.", diagnosisList(shown)),
      card("wide", "Most to gain", method, gapTable(shown)),
    ];
    show(this.element, html("div", { class: "cards" }, cards));
  },
};
