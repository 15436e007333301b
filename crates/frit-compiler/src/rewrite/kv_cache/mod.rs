//! The KV cache pass: gives fed-back state a capacity and a run-time length, and updates it in place.
//!
//! A decoder takes `past [.., p, ..]` and gives `present [.., p + s, ..]`. Here both become one buffer `[.., capacity, ..]`,
//! and the concatenation becomes an [`Op::CacheUpdate`]. [`padding`] then takes `p` out of every other shape, so that one
//! binding serves all tokens up to the capacity. Where it can't, the cache still grows in place, and each length is bound.

mod host_sizes;
mod padding;

use std::sync::Arc;

use frit_ir::{DType, Dim, Graph, Node, Op, Result, Symbol, TensorType, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Compilation;
use crate::state::{Cache, CachePlan, FedBack, Source};
use crate::uses::Uses;
use host_sizes::HostSizes;

/// A pair of an input and an output that can share one buffer.
struct Found<'a> {
    pair: FedBack,
    /// The concatenation or the cache update that leads from one to the other. Without it, they have one shape and
    /// the program says where it writes, if it does.
    update: Option<(&'a Node, usize)>,
}

pub fn plan_caches(graph: Graph, c: &Compilation<'_>) -> Result<Graph> {
    if c.fed_back.is_empty() {
        return Ok(graph);
    }
    let (uses, host) = (Uses::new(&graph), HostSizes::of(&graph, c.fed_back));
    let found: Vec<_> = c.fed_back.iter().filter_map(|&pair| find(&graph, &uses, &host, pair)).collect();
    if found.is_empty() {
        return Ok(graph);
    }
    let build = |growing| Builder::new(&graph, &host, &found, growing).run(&uses, c.fed_back);
    let (rewritten, plan) = build(growing_symbols(&graph, &host, &found)).or_else(|reason| {
        tracing::info!("each length of the state is bound apart, because {reason}");
        build(FxHashSet::default())
    })?;
    c.cache_plan.get_or_init(|| Arc::new(plan));
    Ok(rewritten)
}

fn find<'a>(graph: &'a Graph, uses: &Uses<'_>, host: &HostSizes, pair: FedBack) -> Option<Found<'a>> {
    let (past, present) = (graph.inputs().get(pair.input)?.value, graph.outputs().get(pair.output)?.value);
    let node = graph.producer(present);
    graph.shape(present).iter().all(|dim| host.knows(dim)).then_some(())?;
    let axis = match node.op {
        _ if past == present => return Some(Found { pair, update: None }),
        Op::WritePages(_) if node.inputs[0] == past && uses.only_reader(past).is_some() => {
            return Some(Found { pair, update: None });
        }
        Op::Concat(axis) if node.inputs.len() > 1 && !node.inputs[1..].contains(&past) => axis,
        // Another reader would see the new rows.
        Op::CacheUpdate { axis: axis @ 1.., .. } if uses.only_reader(past).is_some() && node.inputs[1] != past => {
            Some(axis).filter(|_| graph.shape(node.inputs[1])[axis] != 0)?
        }
        _ => return None,
    };
    let are_known = graph.shape(node.inputs[1]).iter().all(|dim| host.knows(dim));
    (node.inputs[0] == past && are_known).then_some(Found { pair, update: Some((node, axis)) })
}

/// The symbols that change from token to token: those of the caches' lengths, and those that checks tie to them.
fn growing_symbols(graph: &Graph, host: &HostSizes, found: &[Found<'_>]) -> FxHashSet<Symbol> {
    let (mut growing, mut steady) = (FxHashSet::default(), FxHashSet::default());
    let note = |set: &mut FxHashSet<_>, dim: &Dim| dim.for_each_symbol(&mut |symbol| _ = set.insert(symbol.clone()));
    for (node, axis) in found.iter().filter_map(|found| found.update) {
        node.inputs[1..].iter().flat_map(|&new| graph.shape(new)).for_each(|dim| note(&mut steady, dim));
        let lengths = [node.inputs[0], node.output()].map(|value| &graph.shape(value)[axis]);
        if lengths[0] != lengths[1] {
            lengths.into_iter().for_each(|dim| note(&mut growing, dim));
        }
    }
    let checked = graph.checks().iter().map(|check| [check.left.clone(), check.right.clone()]);
    let ties: Vec<_> = checked.chain(host.definitions()).filter(|tie| tie.iter().all(|dim| host.knows(dim))).collect();
    let mut count = 0;
    loop {
        growing.retain(|symbol| !steady.contains(symbol));
        if std::mem::replace(&mut count, growing.len()) == growing.len() {
            return growing;
        }
        for tie in &ties {
            if tie.iter().any(|dim| dim.any_symbol(|symbol| growing.contains(symbol))) {
                tie.iter().for_each(|dim| note(&mut growing, dim));
            }
        }
    }
}

/// The new graph in the making.
struct Builder<'a> {
    old: &'a Graph,
    host: &'a HostSizes,
    found: &'a [Found<'a>],
    /// The symbols that no shape of the new graph mentions.
    growing: FxHashSet<Symbol>,
    g: Graph,
    plan: CachePlan,
    moved: Vec<Option<Value>>,
    /// The input that holds [`CachePlan::lengths`].
    lengths: Option<Value>,
    /// The old values that depend on state. The others are masks and positions, which are cheap to rearrange.
    from_state: FxHashSet<Value>,
    /// The old values whose padding is zeros. That of the others is arbitrary.
    zero_padded: FxHashSet<Value>,
}

/// A place that some caches are written at: the starts, the number of rows, the new length and the batch.
type Site = (Value, [Dim; 3]);

impl<'a> Builder<'a> {
    fn new(old: &'a Graph, host: &'a HostSizes, found: &'a [Found<'a>], growing: FxHashSet<Symbol>) -> Self {
        let shapes = old.inputs().iter().map(|port| old.shape(port.value).to_vec()).collect();
        let plan = CachePlan::new(shapes, host.derived.clone());
        let (moved, (lengths, from_state, zero_padded)) = (vec![None; old.value_count()], Default::default());
        Self { old, host, found, growing, g: old.child(), plan, moved, lengths, from_state, zero_padded }
    }

    fn run(mut self, uses: &Uses<'_>, fed_back: &[FedBack]) -> Result<(Graph, CachePlan)> {
        let old = self.old;
        for check in old.checks() {
            if self.host.knows(&check.left) && self.host.knows(&check.right) {
                self.plan.checks.push(check.clone());
            } else {
                self.refuse_growth([&check.left, &check.right], "a check on data")?;
                self.g.add_check(check.clone());
            }
        }
        self.from_state.extend(fed_back.iter().map(|pair| old.inputs()[pair.input].value));
        let (fills, buffers) = self.declare_inputs()?;

        let (mut updated, mut filled) = (FxHashMap::default(), vec![None; fills.len()]);
        for (_, node) in uses.live_nodes().filter(|(_, node)| !matches!(node.op, Op::Input(_))) {
            self.g.set_origin(node.origin.clone());
            if node.inputs.iter().any(|input| self.from_state.contains(input)) {
                self.from_state.extend(node.outputs());
            }
            let updates = |found: &Found<'_>| found.update.is_some_and(|(update, _)| std::ptr::eq(update, node));
            match self.found.iter().position(updates) {
                Some(at) => {
                    let guard = self.plan.caches[at].fill.map(|site| (fills[site], &mut filled[site]));
                    updated.insert(self.found[at].pair.output, self.update(at, buffers[at], guard)?);
                }
                None if node.op.defines().first().is_some_and(|symbol| self.host.has(symbol)) => {}
                None => self.translate(node)?,
            }
        }
        for (position, port) in old.outputs().iter().enumerate() {
            let value = match updated.get(&position) {
                Some(&buffer) => buffer,
                None => self.refuse_growth(old.shape(port.value), "an output").and_then(|()| self.get(port.value))?,
            };
            self.g.output(port.name.clone(), value);
        }
        filled.into_iter().flatten().for_each(|value| self.g.output("filled rows", value));

        let mut mentioned = FxHashSet::default();
        for (_, node) in Uses::new(&self.g).live_nodes() {
            node.op.for_each_symbol(&mut |symbol| _ = mentioned.insert(symbol.clone()));
        }
        self.g.checks().iter().for_each(|check| check.for_each_symbol(&mut |s| _ = mentioned.insert(s.clone())));
        self.plan.outer = self.host.symbols.iter().filter(|&symbol| mentioned.contains(symbol)).cloned().collect();
        Ok((self.g, self.plan))
    }

    /// Declares the model's other inputs, the lengths, the fill levels, and the caches' buffers. Gives the last two.
    fn declare_inputs(&mut self) -> Result<(Vec<Value>, Vec<Value>)> {
        let (old, mut sites) = (self.old, Vec::<Site>::new());
        for found in self.found {
            let (mut axis, mut fill) = (None, None);
            if let Some((node, along)) = found.update {
                let lengths = [node.inputs[0], node.output()].map(|value| old.shape(value)[along].clone());
                if matches!(node.op, Op::CacheUpdate { .. }) {
                    let rows = old.shape(node.inputs[1]);
                    let site = (node.inputs[2], [rows[along].clone(), lengths[1].clone(), rows[0].clone()]);
                    fill = sites.iter().position(|other| *other == site).or(Some(sites.len()));
                    sites.extend(Some(site).filter(|_| fill == Some(sites.len())));
                }
                let has_capacity = lengths[0] != lengths[1] || self.grows(&lengths[0]);
                axis = Some((along, has_capacity.then(|| lengths[1].clone())));
                lengths.into_iter().filter(|_| has_capacity).for_each(|length| self.plan.bound(length));
            }
            let (axis, length) = axis.unwrap_or_default();
            self.plan.caches.push(Cache { pair: found.pair, axis, length, fill });
        }

        for (position, port) in old.inputs().iter().enumerate() {
            if self.found.iter().all(|found| found.pair.input != position) {
                let ty = old.ty(port.value);
                if self.from_state.contains(&port.value) {
                    self.refuse_growth(&ty.shape, "state that is rewritten whole")?;
                }
                let shape = self.bounds(&ty.shape)?;
                let is_padded = shape != ty.shape;
                self.plan.sources.push(if is_padded {
                    Source::Padded(position, shape.clone())
                } else {
                    Source::Input(position)
                });
                self.moved[port.value.index()] = Some(self.g.input(port.name.clone(), ty.with_shape(shape))?);
            }
        }
        if !self.growing.is_empty() {
            self.plan.sources.push(Source::Lengths);
            self.lengths = Some(self.g.input("lengths", TensorType::new(DType::I64, ["number of lengths"]))?);
        }
        let mut fills = Vec::new();
        for (site, (_, [.., batch])) in sites.into_iter().enumerate() {
            self.refuse_growth([&batch], "a batch")?;
            self.plan.sources.push(Source::Fill(site));
            fills.push(self.g.input("filled rows", TensorType::new(DType::I64, [batch]))?);
        }

        let mut buffers = Vec::new();
        for Cache { pair, axis, length, .. } in self.plan.caches.clone() {
            let port = &old.inputs()[pair.input];
            let held = old.ty(port.value);
            let ty = if length.is_some() { held.with_axis(axis, self.plan.capacity()) } else { held.clone() };
            self.refuse_growth(&ty.shape, "a cache's other axes")?;
            let buffer = self.g.input(port.name.clone(), ty)?;
            self.moved[port.value.index()] = Some(self.in_use(buffer, held)?);
            buffers.push(buffer);
        }
        Ok((fills, buffers))
    }

    /// The part of a cache's buffer that stands for a value of this type.
    fn in_use(&mut self, buffer: Value, ty: &TensorType) -> Result<Value> {
        match (0..ty.rank()).find(|&axis| self.g.shape(buffer)[axis] == self.plan.capacity()) {
            Some(axis) => self.bound(&ty.shape[axis]).and_then(|length| self.g.slice(buffer, axis, 0, length)),
            None => Ok(buffer),
        }
    }

    /// Writes the new rows of a cache into its buffer, and gives that.
    ///
    /// Where the model chooses the place, `guard` has the input that says how many rows of each sequence are filled, and
    /// takes the same for after the run. A write below that level fails, since a run that fails later could not undo it.
    fn update(&mut self, cache: usize, mut buffer: Value, guard: Option<(Value, &mut Option<Value>)>) -> Result<Value> {
        let Some((node, axis)) = self.found[cache].update else { return Ok(buffer) };
        let op = Op::CacheUpdate { axis, length: self.g.shape(buffer)[axis].clone(), truncates: false };
        let old = self.old;
        match guard {
            Some((level, next)) => {
                let (rows, count) = (self.get(node.inputs[1])?, &old.shape(node.inputs[1])[axis]);
                self.refuse_growth(old.shape(node.inputs[1]), "a cache's new rows")?;
                self.plan.require(1.into(), frit_ir::Relation::AtMost, count.clone());
                let (starts, count) = (self.starts_that_fit(node, axis)?, self.scalar(count)?);
                let starts = self.g.map(&[starts, level], |e, args| {
                    e.lt(args[0], args[1]).and_then(|overwrites| e.select(overwrites, -1.0, args[0]))
                })?;
                *next = Some(self.g.binary(frit_ir::Binary::Add, starts, count)?);
                buffer = self.g.apply(op, &[buffer, rows, starts])?;
            }
            None => {
                let mut start = old.shape(node.inputs[0])[axis].clone();
                for &part in &node.inputs[1..] {
                    self.refuse_growth(old.shape(part), "a cache's new rows")?;
                    let (rows, starts) = (self.get(part)?, self.vector(std::slice::from_ref(&start))?);
                    buffer = self.g.apply(op.clone(), &[buffer, rows, starts])?;
                    start = start + &old.shape(part)[axis];
                }
            }
        }
        self.moved[node.output().index()] = Some(self.in_use(buffer, old.ty(node.output()))?);
        self.zero_padded.insert(node.output());
        Ok(buffer)
    }
}
