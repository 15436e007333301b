// Every step as a table. Only the rows in sight exist.

state.views.Steps = (() => {
  const ROW = 28;
  const rate = (amount, step) => (step.seconds && amount ? amount / step.seconds / 1e9 : NaN);
  const figure = (value) => Number.isFinite(value) && digits(value);
  const operator = (step) => [
    html("span", { style: `margin-left: ${14 * step.depth}px` }),
    dot(step),
    step.title,
    step.engine === "fallback" && roofline && html("span", { class: "bad" }, " fallback"),
  ];
  /** A heading, a class, a cell's contents, and what the column sorts by. */
  const COLUMNS = [
    ["#", "number muted", (step) => step.index, (step) => step.index],
    ["Operator", "clip", operator, (step) => step.title],
    ["Result", "clip mono", (step) => step.outputs.join(", ")],
    ["Nodes", "clip muted", (step) => shorten(step.nodes.join(", "), 200)],
    ["Time", "number", (step) => time(step.seconds), (step) => -step.seconds],
    ["", "", (step) => bar(step, step.seconds, atLimit(step), slowest)],
    ["Of limit", "number", (step) => percent(step.share), (step) => step.share || Infinity],
    ["GFLOP/s", "number", (step) => figure(rate(step.flops, step)), (step) => -rate(step.flops, step) || 0],
    ["GB/s", "number", (step) => figure(rate(step.bytes, step)), (step) => -rate(step.bytes, step) || 0],
  ];
  let [order, sorted, direction] = [[], 0, 1];
  const head = html("div", { class: "row head", role: "row" });
  const rows = html("div", { class: "rows", role: "rowgroup" });
  const attributes = {
    class: "scroll",
    role: "grid",
    tabindex: 0,
    "aria-label": "Steps",
    "data-walks": "",
    onscroll: draw,
  };
  const element = html("div", attributes, head, rows);

  function heading([title, kind, , key], at) {
    const onclick = () => {
      [sorted, direction] = [at, sorted === at ? -direction : 1];
      arrange();
      element.scrollTop = 0;
      head.children[at].firstChild.focus();
      draw();
    };
    const sort = at === sorted ? "other" : null;
    const contents = key ? html("button", { onclick, title: "Sort" }, title) : title;
    return html(
      "div",
      { role: "columnheader", class: kind.includes("number") ? "number" : "", "aria-sort": sort },
      contents,
    );
  }

  function arrange() {
    const key = COLUMNS[sorted][3];
    order = steps.filter(matches).sort((a, b) => direction * ((key(a) > key(b)) - (key(a) < key(b))));
    rows.style.height = `${order.length * ROW}px`;
    element.setAttribute("aria-rowcount", order.length + 1);
    show(head, COLUMNS.map(heading));
  }

  function draw() {
    const first = Math.max(0, Math.floor(element.scrollTop / ROW) - 4);
    const row = (step, at) =>
      html(
        "div",
        {
          class: "row",
          role: "row",
          id: `step-${step.index}`,
          style: `top: ${(first + at) * ROW}px`,
          "aria-rowindex": first + at + 2,
          "aria-selected": step === state.step,
          onclick: () => select(step),
        },
        COLUMNS.map(([, kind, cell]) => html("div", { class: kind, role: "gridcell" }, cell(step))),
      );
    const inSight = order.slice(first, first + Math.ceil(element.clientHeight / ROW) + 8);
    show(rows, order.length ? inSight.map(row) : html("p", { class: "empty" }, "No step matches."));
    element.setAttribute("aria-activedescendant", `step-${state.step?.index}`);
  }

  function update(cause) {
    if (cause === "view" || cause === "search") arrange();
    const top = order.indexOf(state.step) * ROW;
    if (top >= 0) element.scrollTop = clamp(element.scrollTop, top + 3 * ROW - element.clientHeight, top - ROW);
    draw();
  }

  return { element, update, order: () => order };
})();
