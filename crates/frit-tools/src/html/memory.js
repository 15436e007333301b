// The arena over time: each buffer is a block, from the step that writes it to the last that reads it.

state.views.Memory = (() => {
  const [LEFT, TOP, RIGHT, BOTTOM, LIVE, GAP] = [72, 26, 16, 28, 70, 34];
  const blocks = buffers
    .filter((buffer) => buffer.role === "arena" && buffer.bytes > 0 && buffer.writers.length)
    .map((buffer) => {
      const users = [...buffer.writers, ...buffer.readers];
      return { ...buffer, users, first: buffer.writers[0].index, end: most(users, (step) => step.index + 1) };
    });
  // A result that takes over its input's memory counts once.
  const live = new Float64Array(steps.length + 1);
  for (const group of groupBy(blocks, (block) => block.offset)) {
    let taken = 0;
    for (const { first, end, bytes } of group.sort((a, b) => a.first - b.first)) {
      live[Math.min(Math.max(first, taken), end)] += bytes;
      live[end] -= bytes;
      taken = end;
    }
  }
  for (let step = 1; step < live.length; step++) live[step] += live[step - 1];
  const peak = steps[live.indexOf(most(live, (bytes) => bytes))];

  /** The steps in sight. */
  let [start, span] = [0, steps.length];
  let blockAt = () => undefined;
  const describe = (block) => [
    `${size(block.bytes)} at offset ${size(block.offset)}, from step ${block.first} to ${block.end - 1}`,
    ...stepTip(block.writers[0]),
  ];
  const canvas = html("canvas", {
    role: "img",
    "aria-label": "The arena's buffers by step and offset",
    onclick: (event) => select(blockAt(event)?.writers[0]),
    onpointermove: (event) => tip(event, blockAt(event) && describe(blockAt(event))),
    onpointerleave: (event) => tip(event),
  });
  const summary = html(
    "p",
    {},
    `The arena takes ${size(run.arenaBytes)}, and no plan could take less than ${size(run.liveBytes)}`,
    blocks.length > 0 && [", at ", stepLink(peak)],
    `. Beside it are ${size(run.weightBytes)} of weights and ${size(run.scratchBytes)} of scratch.`,
  );
  const chart = html("div", { class: "arena", tabindex: 0, "data-walks": "" }, canvas);
  const element = blocks.length
    ? [html("div", { class: "toolbar" }, summary, zoomButtons(zoom)), chart]
    : html("p", { class: "empty", tabindex: 0 }, "This run keeps nothing in an arena.");

  function zoom(factor) {
    span = clamp(Math.round(span / factor), Math.min(8, steps.length), steps.length);
    start = -Infinity;
    update();
  }

  function update() {
    if (!blocks.length) return;
    const chosen = state.step.index;
    if (chosen < start || chosen >= start + span || start < 0)
      start = clamp(chosen - (span >> 1), 0, steps.length - span);
    const { pen, width, height, color } = surface(canvas);
    const [floor, ceiling, across] = [height - BOTTOM, TOP + LIVE + GAP, (width - LEFT - RIGHT) / span];
    const x = (step) => LEFT + (clamp(step, start, start + span) - start) * across;
    const y = (bytes) => floor - (bytes / run.arenaBytes) * (floor - ceiling);
    const label = (text, left, top, textAlign) =>
      Object.assign(pen, { fillStyle: color("muted"), textAlign }).fillText(text, left, top);
    const rule = (bytes, top) => {
      Object.assign(pen, { fillStyle: color("line") }).fillRect(LEFT, top, width - LEFT - RIGHT, 1);
      label(size(bytes), LEFT - 8, top + 4, "right");
    };

    Object.assign(pen, { fillStyle: color("chosen") }).fillRect(x(chosen), TOP, Math.max(across, 2), floor - TOP);
    for (let quarter = 0; quarter <= 4; quarter++)
      rule((run.arenaBytes * quarter) / 4, y((run.arenaBytes * quarter) / 4));
    rule(run.arenaBytes, TOP);
    rule(0, TOP + LIVE);
    label("Alive at each step", LEFT, TOP - 8, "left");
    label("Each buffer at its offset, in the color of the step that writes it", LEFT, ceiling - 8, "left");
    const every = [1, 2, 5]
      .flatMap((digit) => [0, 1, 2, 3, 4, 5].map((power) => digit * 10 ** power))
      .sort((a, b) => a - b)
      .find((gap) => gap * across > 56);
    for (let step = Math.ceil(start / every) * every; step < start + span; step += every)
      label(`#${step}`, x(step + 0.5), floor + 17, "center");

    pen.beginPath();
    pen.moveTo(LEFT, TOP + LIVE);
    for (let step = start; step < start + span; step++) {
      for (const edge of [step, step + 1]) pen.lineTo(x(edge), TOP + LIVE * (1 - live[step] / run.arenaBytes));
    }
    pen.lineTo(x(start + span), TOP + LIVE);
    Object.assign(pen, { fillStyle: color("edge"), globalAlpha: 0.6 }).fill();

    const frame = (block) => {
      const [wide, high] = [x(block.end) - x(block.first), y(block.offset) - y(block.offset + block.bytes)];
      return [
        x(block.first),
        y(block.offset + block.bytes),
        Math.max(wide - (wide > 4), 0.5),
        Math.max(high - (high > 4), 1),
      ];
    };
    const inSight = blocks.filter((block) => block.end > start && block.first < start + span);
    for (const block of inSight) {
      const look = { fillStyle: color(block.writers[0].family), globalAlpha: block.writers.some(matches) ? 1 : 0.15 };
      Object.assign(pen, look).fillRect(...frame(block));
    }
    Object.assign(pen, { strokeStyle: color("text"), lineWidth: 1.5, globalAlpha: 1 });
    for (const block of inSight) if (block.users.includes(state.step)) pen.strokeRect(...frame(block));
    blockAt = ({ offsetX, offsetY }) =>
      inSight.findLast((block) => {
        const [left, top, wide, high] = frame(block);
        return offsetX >= left && offsetX <= left + wide + 1 && offsetY >= top && offsetY <= top + high + 1;
      });
  }

  return { element, update, zoom };
})();
