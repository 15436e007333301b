// Draws the part of the fused graph that is in sight.

state.views.Graph = (() => {
  let [layout, zoom, grip] = [null, 1, null];
  const picture = svg("svg", { role: "img", "aria-label": "The fused graph" });
  const pane = html("div", { class: "scroll graph", tabindex: 0, "data-walks": "", onscroll: draw }, picture);
  const note = html("p", {}, "Each box is one step, with all that was fused into it. Drag or scroll to move.");
  const element = [html("div", { class: "toolbar" }, note, zoomButtons(rescale)), pane];

  pane.addEventListener("pointerdown", ({ clientX, clientY, pointerType, target }) => {
    if (pointerType === "mouse" && target !== pane) grip = [clientX + pane.scrollLeft, clientY + pane.scrollTop];
  });
  pane.addEventListener("pointermove", ({ clientX, clientY, buttons }) => {
    if (!buttons) grip = null;
    if (grip) pane.scrollTo(grip[0] - clientX, grip[1] - clientY);
  });
  const wheel = (event) => event.ctrlKey && (event.preventDefault(), rescale(Math.exp(-event.deltaY / 400)));
  pane.addEventListener("wheel", wheel, { passive: false });

  function resize() {
    const [width, height] = [layout.width * zoom, layout.height * zoom];
    fill(picture, { width, height, viewBox: `0 0 ${layout.width} ${layout.height}` }, []);
  }

  const center = (x, y) => pane.scrollTo(x * zoom - pane.clientWidth / 2, y * zoom - pane.clientHeight / 2);

  function rescale(factor) {
    const x = (pane.scrollLeft + Math.min(pane.clientWidth, layout.width * zoom) / 2) / zoom;
    const y = (pane.scrollTop + pane.clientHeight / 2) / zoom;
    zoom = clamp(zoom * factor, 0.2, 2);
    resize();
    center(x, y);
    draw();
  }

  function curve(from, to) {
    const [top, middle] = [from.y + NODE.height, (from.y + NODE.height + to.y) / 2];
    // Edges meet a box on the side that they come from, so that they stay apart.
    const [start, end] = [
      [from, to],
      [to, from],
    ].map(([own, other]) => own.x + clamp((other.x - own.x) / 4, -own.width / 2.5, own.width / 2.5));
    return `M${start} ${top}C${start} ${middle} ${end} ${middle} ${end} ${to.y}${to.width ? "" : `v${NODE.height}`}`;
  }

  function box(node) {
    const { step, port } = node;
    const text = (x, y, words, attributes) => zoom > 0.4 && svg("text", { x, y, ...attributes }, words);
    const frame = (rx) => svg("rect", { class: "box", width: NODE.width, height: NODE.height, rx });
    const transform = `translate(${node.x - NODE.width / 2} ${node.y})`;
    if (port) {
      const centered = { "text-anchor": "middle" };
      const name = text(NODE.width / 2, 26, shorten(port.name, 24), { class: "name", ...centered });
      return svg(
        "g",
        { class: "node port", transform },
        frame(29),
        name,
        text(NODE.width / 2, 42, `${port.role}, ${size(port.bytes)}`, centered),
      );
    }
    const kind = `node${step === state.step ? " chosen" : ""}${matches(step) ? "" : " faded"}`;
    const more = step.nodes.length > 1 ? ` +${step.nodes.length - 1}` : "";
    const origin = step.nodes[0] ?? "";
    return svg(
      "g",
      { class: kind, transform, style: hue(step), onclick: () => select(step) },
      svg(
        "title",
        {},
        stepTip(step)
          .map((line) => shorten(line, 200))
          .join("\n"),
      ),
      frame(7),
      svg("rect", {
        class: "hue",
        x: 5,
        y: 7,
        width: zoom > 0.4 ? 4 : NODE.width - 10,
        height: NODE.height - 14,
        rx: 2,
      }),
      text(16, 18, shorten(step.title, 19), { class: "name" }),
      text(NODE.width - 9, 18, time(step.seconds), { "text-anchor": "end" }),
      text(16, 34, shorten(step.outputs.join(", "), 30)),
      text(16, 49, (origin.length > 27 ? `…${origin.slice(-26)}` : origin) + more),
    );
  }

  function draw() {
    if (!layout) return;
    const chosen = layout.ofStep[state.step?.index];
    const [left, right] = [
      pane.scrollLeft / zoom - NODE.width,
      (pane.scrollLeft + pane.clientWidth) / zoom + NODE.width,
    ];
    const layerAt = (pixels) => Math.floor(pixels / zoom / NODE.pitch);
    const layers = layout.layers.slice(
      Math.max(0, layerAt(pane.scrollTop) - 2),
      layerAt(pane.scrollTop + pane.clientHeight) + 2,
    );
    const [plain, near, boxes] = [[], [], []];
    const feeders = new Set(chosen?.feeders);
    const inSight = (item) => left < item.x && item.x < right;
    for (const item of layers.flat()) {
      const source = item.source ?? item;
      for (const lower of item.below.filter((lower) => inSight(item) || inSight(lower))) {
        const leadsToChosen = lower === chosen || (!lower.width && feeders.has(source) && lower.layer < chosen.layer);
        (source === chosen || leadsToChosen ? near : plain).push(curve(item, lower));
      }
      if (item.width && inSight(item)) boxes.push(box(item));
    }
    // Edges that have no trunk are drawn for the selected step alone.
    const isFar = (upper, lower) => upper.hasFarReaders && lower.layer > upper.layer + 1;
    for (const reader of chosen?.readers ?? []) if (isFar(chosen, reader)) near.push(curve(chosen, reader));
    for (const feeder of feeders) if (isFar(feeder, chosen)) near.push(curve(feeder, chosen));
    show(
      picture,
      svg("path", { class: "edge", d: plain.join("") }),
      svg("path", { class: "edge near", d: near.join("") }),
      boxes,
    );
  }

  function update(cause) {
    if (!layout) {
      layout = layOut();
      resize();
      if (layout.ofStep.some((node) => node.hasFarReaders))
        note.append(" The longest edges show when a step is selected.");
    }
    const node = layout.ofStep[state.step?.index];
    if (node && (cause === "view" || cause === "step")) {
      const [x, y] = [node.x * zoom - pane.scrollLeft, node.y * zoom - pane.scrollTop];
      const isHidden = x < 0 || x > pane.clientWidth || y < 0 || y + NODE.height * zoom > pane.clientHeight;
      if (isHidden || cause === "view") center(node.x, node.y);
    }
    draw();
  }

  return { element, update, zoom: rescale };
})();
