// Places the fused graph in layers, from the inputs down, in time that is nearly linear in its size.

const NODE = { width: 208, height: 58, gap: 22, pitch: 88, margin: 24 };
/** The most places that edges may take in the layers that they pass. The longest edges go without. */
const MOST_BENDS = 100_000;

/** The steps, the inputs, the outputs and the concatenations, each after all that feed it. */
function graphNodes() {
  const [nodes, ofStep, enclosing] = [[], [], []];
  /** For each buffer, the node that stands for what has been written to it, followed by any later writers. */
  const sources = new Map();
  const add = (fields, feeders) => {
    const node = { width: NODE.width, feeders: distinct(feeders), readers: [], above: [], below: [], ...fields };
    for (const feeder of node.feeders) feeder.readers.push(node);
    nodes.push(node);
    return node;
  };
  const port = (buffer, name, feeders) => add({ port: { ...buffer, name } }, feeders);
  const source = (buffer, step) => {
    const parts = sources.get(buffer) ?? [];
    if (parts.length > 1) sources.set(buffer, [port(buffer, "joined in place", parts)]);
    else if (buffer.role === "input" && !parts.length && !step.depth)
      sources.set(buffer, [port(buffer, buffer.name, [])]);
    return sources.get(buffer) ?? [];
  };
  for (const step of steps) {
    const feeders = step.reads.flatMap((buffer) => source(buffers[buffer], step));
    // The steps of a loop or a branch hang from the step that runs them.
    const node = add({ step }, feeders.length || !step.depth ? feeders : [enclosing[step.depth - 1]]);
    ofStep[step.index] = enclosing[step.depth] = node;
    for (const buffer of step.writes.map((position) => buffers[position])) {
      (sources.get(buffer) ?? sources.set(buffer, []).get(buffer)).push(node);
    }
  }
  for (const buffer of buffers) {
    if (buffer.role === "output" && buffer.writers[0]?.depth === 0) port(buffer, buffer.name, sources.get(buffer));
  }
  return { nodes, ofStep };
}

function assignLayers(nodes) {
  for (const node of nodes) node.layer = most(node.feeders, (feeder) => feeder.layer + 1);
  // A node sinks to just above its first reader, unless that stretches more edges than it shortens.
  for (const node of [...nodes].reverse()) {
    if (node.readers.length && node.feeders.length <= node.readers.length) {
      node.layer = least(node.readers, (reader) => reader.layer) - 1;
    }
  }
}

/** Gives each node one trunk through the layers below it, from which all its edges branch. */
function addTrunks(nodes, layers) {
  const link = (upper, lower) => (upper.below.push(lower), lower.above.push(upper));
  const reach = (node) => most(node.readers, (reader) => reader.layer - node.layer - 1);
  let spare = MOST_BENDS;
  for (const node of [...nodes].sort((a, b) => reach(a) - reach(b))) {
    const trunk = [node];
    spare -= reach(node);
    for (let left = spare < 0 ? 0 : reach(node); left > 0; left--) {
      const bend = { width: 0, source: node, layer: trunk.at(-1).layer + 1, above: [], below: [] };
      link(trunk.at(-1), bend);
      trunk.push(bend);
      layers[bend.layer].push(bend);
    }
    for (const reader of node.readers) {
      const branch = trunk[reader.layer - node.layer - 1];
      if (branch) link(branch, reader);
      else node.hasFarReaders = true;
    }
  }
}

/** Puts a layer's items in the order of their wishes, and as near to those as their widths allow. */
function pack(layer, wish) {
  for (const item of layer) item.wish = wish(item);
  layer.sort((a, b) => a.wish - b.wish || a.width - b.width);
  // With the room before each item taken off, this is isotonic regression: neighbors that collide share their mean.
  const blocks = [];
  let room = 0;
  layer.forEach((item, at) => {
    if (at) room += (layer[at - 1].width + item.width) / 2 + (layer[at - 1].width + item.width ? NODE.gap : 8);
    const weight = item.width ? 1 : 3;
    const block = { start: at, total: weight * (item.wish - room), weight };
    item.x = room;
    while (blocks.length && blocks.at(-1).total / blocks.at(-1).weight > block.total / block.weight) {
      const before = blocks.pop();
      Object.assign(block, {
        start: before.start,
        total: block.total + before.total,
        weight: block.weight + before.weight,
      });
    }
    blocks.push(block);
  });
  blocks.forEach((block, at) => {
    for (const item of layer.slice(block.start, blocks[at + 1]?.start)) item.x += block.total / block.weight;
  });
  // Without this, a long graph would drift sideways by half a box at every skip connection.
  const boxes = layer.filter((item) => item.width);
  const middle = boxes.length && (boxes[0].x + boxes.at(-1).x) / 2;
  for (const item of layer) item.x -= middle;
}

function layOut() {
  const { nodes, ofStep } = graphNodes();
  assignLayers(nodes);
  const layers = Array.from({ length: most(nodes, (node) => node.layer + 1) }, () => []);
  for (const node of nodes) layers[node.layer].push(node);
  addTrunks(nodes, layers);
  const toward = (side) => (item) => {
    const boxes = item.width ? item[side].filter((other) => other.width) : [];
    const others = boxes.length ? boxes : item[side];
    return others.length ? sum(others, (other) => other.x) / others.length : (item.x ?? 0);
  };
  for (let sweep = 0; sweep < 3; sweep++) {
    const downwards = sweep % 2 === 0;
    for (const layer of downwards ? layers : [...layers].reverse()) pack(layer, toward(downwards ? "above" : "below"));
  }
  const items = layers.flat();
  const half = most(items, (item) => Math.abs(item.x) + item.width / 2) + NODE.margin;
  for (const item of items) Object.assign(item, { x: item.x + half, y: NODE.margin + item.layer * NODE.pitch });
  return { layers, ofStep, width: 2 * half, height: layers.length * NODE.pitch + NODE.margin };
}
