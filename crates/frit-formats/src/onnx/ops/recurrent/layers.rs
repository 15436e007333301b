//! RNN, GRU and LSTM. One product projects all the inputs, and each direction is a loop.

use frit_ir::{Binary, Dim, ExprBuilder, Graph, Op, Reg, Result, Value, ensure};

use super::activation::Activation;
use super::{Step, repeat};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::quantized::linear::Grid;
use crate::onnx::ops::quantized::products::quantize_and_multiply;
use frit_nn::compose::{Compose, clamp, float_type};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::many("GRU", |cx| plain(cx, Cell::Gru { resets_product: cx.attribute_or("linear_before_reset", false)? })),
    Operator::many("LSTM", |cx| plain(cx, Cell::lstm(cx)?)),
    Operator::many("RNN", |cx| plain(cx, Cell::Rnn)),
];

#[derive(Clone, Copy)]
enum Cell {
    Rnn,
    /// The reset gate applies to the recurrent product, or else to the state before it.
    Gru {
        resets_product: bool,
    },
    /// If coupled, the forget gate is one minus the input gate.
    Lstm {
        coupled: bool,
    },
}

impl Cell {
    fn lstm(cx: &Context) -> Result<Self> {
        Ok(Self::Lstm { coupled: cx.attribute_or("input_forget", false)? })
    }

    /// The numbers of gates and of states, and the default activations.
    fn outline(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Self::Rnn => (1, 1, &["Tanh"]),
            Self::Gru { .. } => (3, 1, &["Sigmoid", "Tanh"]),
            Self::Lstm { .. } => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
        }
    }
}

/// A matrix for each direction.
#[derive(Clone, Copy)]
enum Weights {
    /// `[directions, gates * hidden, inputs]`.
    Float(Value),
    /// `[directions, inputs, gates * hidden]`, and a grid with an axis for the directions.
    Quantized(Value, Grid),
}

impl Weights {
    fn capture(self, step: &mut Step) -> Result<Self> {
        Ok(match self {
            Self::Float(matrices) => Self::Float(step.capture(matrices)?),
            Self::Quantized(codes, Grid { scale, zero }) => {
                let grid = Grid { scale: step.capture(scale)?, zero: zero.map(|zero| step.capture(zero)).transpose()? };
                Self::Quantized(step.capture(codes)?, grid)
            }
        })
    }

    /// The lengths of the axes for the directions, the inputs and the outputs.
    fn lengths(self, graph: &Graph) -> Result<[Dim; 3]> {
        match self {
            Self::Float(matrices) => graph.axes(matrices, "the weights").map(|[ways, made, taken]| [ways, taken, made]),
            Self::Quantized(codes, _) => graph.axes(codes, "the weights"),
        }
    }

    /// `x` times `count` columns of one direction's matrix, from `first` on.
    fn project(self, graph: &mut Graph, x: Value, way: usize, first: &Dim, count: &Dim) -> Result<Value> {
        match self {
            Self::Float(matrices) => {
                let rows = graph.part(matrices, 0, way).and_then(|matrix| graph.slice(matrix, 0, first, count))?;
                let columns = graph.flip_matrices(rows).and_then(|columns| graph.cast(columns, graph.dtype(x)))?;
                graph.matmul(x, columns)
            }
            Self::Quantized(codes, Grid { scale, zero }) => {
                let zero = zero.map(|zero| graph.part(zero, 0, way)).transpose()?;
                let matrix = (graph.part(codes, 0, way)?, Grid { scale: graph.part(scale, 0, way)?, zero });
                quantize_and_multiply(graph, x, matrix)
                    .and_then(|all| graph.slice(all, graph.rank(x) - 1, first, count))
            }
        }
    }
}

/// One direction of a layer.
struct Pass<'a> {
    cell: Cell,
    way: usize,
    hidden: &'a Dim,
    activations: &'a [Activation],
    clip: Option<f64>,
    recurrence: Weights,
    /// A GRU's bias that the reset gate applies to, or an LSTM's peepholes.
    extra: Option<Value>,
}

impl Pass<'_> {
    /// The activation at `position`, of a clipped sum.
    fn gate(&self, e: &mut ExprBuilder, position: usize, terms: &[Reg]) -> Result<Reg> {
        let sum = terms[1..].iter().try_fold(terms[0], |sum, &term| e.add(sum, term))?;
        let sum = self.clip.map_or(Ok(sum), |clip| clamp(e, sum, -clip, clip))?;
        self.activations[position].apply(e, sum)
    }

    /// One gate's part of the last axis.
    fn columns(&self, graph: &mut Graph, x: Value, gate: usize) -> Result<Value> {
        graph.slice(x, graph.rank(x) - 1, self.hidden * gate, self.hidden)
    }

    /// The next state, from the projected inputs of one step.
    fn advance(&self, step: &mut Step, inputs: Value, state: &[Value]) -> Result<Vec<Value>> {
        let (weights, extra) =
            (self.recurrence.capture(step)?, self.extra.map(|extra| step.capture(extra)).transpose()?);
        let g = &mut step.graph;
        let recur = |g: &mut Graph, x: Value, first: usize, count: usize| {
            weights.project(g, x, self.way, &(self.hidden * first), &(self.hidden * count))
        };
        match self.cell {
            Cell::Rnn => {
                let product = recur(g, state[0], 0, 1)?;
                Ok(vec![g.map(&[inputs, product], |e, args| self.gate(e, 0, args))?])
            }
            Cell::Gru { resets_product } => {
                let product = recur(g, state[0], 0, if resets_product { 3 } else { 2 })?;
                let terms = [g.slice(inputs, 1, 0, self.hidden * 2)?, g.slice(product, 1, 0, self.hidden * 2)?];
                let gates = g.map(&terms, |e, args| self.gate(e, 0, args))?;
                let (update, reset) = (self.columns(g, gates, 0)?, self.columns(g, gates, 1)?);
                let remembered = if resets_product {
                    let whole = self.columns(g, product, 2).and_then(|whole| g.plus(whole, extra))?;
                    g.binary(Binary::Mul, reset, whole)?
                } else {
                    g.binary(Binary::Mul, reset, state[0]).and_then(|kept| recur(g, kept, 2, 1))?
                };
                let fresh = self.columns(g, inputs, 2)?;
                let next = g.map(&[fresh, remembered, update, state[0]], |e, args| {
                    let (candidate, share) = (self.gate(e, 1, &args[..2])?, e.sub(1.0, args[2])?);
                    let (new, old) = (e.mul(share, candidate)?, e.mul(args[2], args[3])?);
                    e.add(new, old)
                })?;
                Ok(vec![next])
            }
            Cell::Lstm { coupled } => {
                let sums = recur(g, state[0], 0, 4).and_then(|product| g.binary(Binary::Add, product, inputs))?;
                // The gates are input, output, forget and cell. The first three may peep at a memory.
                let open = |g: &mut Graph, gate: usize, memory: Value| {
                    let mut terms = vec![self.columns(g, sums, gate)?];
                    if let Some(peepholes) = extra.filter(|_| gate < 3) {
                        terms.extend([self.columns(g, peepholes, gate)?, memory]);
                    }
                    g.map(&terms, |e, args| {
                        let terms = match *args {
                            [sum, weight, memory] => &[sum, e.mul(weight, memory)?],
                            _ => args,
                        };
                        self.gate(e, usize::from(gate == 3), terms)
                    })
                };
                let (input, candidate) = (open(g, 0, state[1])?, open(g, 3, state[1])?);
                let forget =
                    if coupled { g.map(&[input], |e, args| e.sub(1.0, args[0]))? } else { open(g, 2, state[1])? };
                let memory = g.map(&[forget, state[1], input, candidate], |e, args| {
                    let (old, new) = (e.mul(args[0], args[1])?, e.mul(args[2], args[3])?);
                    e.add(old, new)
                })?;
                let output = open(g, 1, memory)?;
                let next = g.map(&[output, memory], |e, args| {
                    self.activations[2].apply(e, args[1]).and_then(|squashed| e.mul(args[0], squashed))
                })?;
                Ok(vec![next, memory])
            }
        }
    }

    /// The bias of the projected inputs, from this direction's input and recurrent biases.
    fn merge_biases(&mut self, graph: &mut Graph, biases: Value) -> Result<Value> {
        let width = self.hidden * self.cell.outline().0;
        let (input, mut recurrent) = (graph.slice(biases, 0, 0, &width)?, graph.slice(biases, 0, &width, &width)?);
        if matches!(self.cell, Cell::Gru { resets_product: true }) {
            self.extra = Some(self.columns(graph, recurrent, 2)?);
            recurrent =
                graph.slice(recurrent, 0, 0, self.hidden * 2).and_then(|kept| graph.fit_axis(kept, 0, &width, 0.0))?;
        }
        graph.binary(Binary::Add, input, recurrent)
    }

    /// The last states and then, if `keeps_rows`, every step's output. Where `live` is false, a sequence rests.
    fn run(
        &self,
        cx: &mut Context,
        inputs: Value,
        live: Option<Value>,
        state: &[Value],
        keeps_rows: bool,
    ) -> Result<Vec<Value>> {
        let length = cx.graph.shape(inputs)[0].clone();
        repeat(cx, &length, state, |step, state| {
            let inputs = step.current(inputs)?;
            let mut next = self.advance(step, inputs, state)?;
            let mut row = next[0];
            if let Some(live) = live {
                let live = step.current(live)?;
                row = step.graph.map(&[live, row], |e, args| e.select(args[0], args[1], 0.0))?;
                for (next, &old) in next.iter_mut().zip(state) {
                    *next = step.graph.select(live, *next, old)?;
                }
            }
            next.extend(keeps_rows.then_some(row));
            Ok(next)
        })
    }
}

/// The activations of every direction, one after another.
fn activations(cx: &Context, defaults: &[&str], ways: usize) -> Result<Vec<Activation>> {
    let given: &[String] = cx.attribute_or("activations", &[][..])?;
    let names = if given.is_empty() { defaults.repeat(ways) } else { given.iter().map(String::as_str).collect() };
    // RNN's own default lists two, whatever the direction.
    let (wanted, found) = (defaults.len() * ways, names.len());
    ensure!(found == wanted || found == defaults.len() * 2, Invalid, "there are {found} activations, not {wanted}");
    let (mut alphas, mut betas) =
        (cx.attribute_or("activation_alpha", &[][..])?, cx.attribute_or("activation_beta", &[][..])?);
    names.into_iter().map(|name| Activation::named(name, &mut alphas, &mut betas)).collect()
}

fn plain(cx: &mut Context, cell: Cell) -> Result<Vec<Value>> {
    layer(cx, cell, Weights::Float(cx.input(1)?), Weights::Float(cx.input(2)?))
}

pub(in crate::onnx::ops) fn quantized_lstm(cx: &mut Context) -> Result<Vec<Value>> {
    let weights = |codes: usize, scale: usize| {
        Result::<_>::Ok(Weights::Quantized(
            cx.input(codes)?,
            Grid { scale: cx.input(scale)?, zero: cx.optional(scale + 1)? },
        ))
    };
    let (projection, recurrence) = (weights(1, 8)?, weights(2, 10)?);
    layer(cx, Cell::lstm(cx)?, projection, recurrence)
}

fn layer(cx: &mut Context, cell: Cell, projection: Weights, recurrence: Weights) -> Result<Vec<Value>> {
    let directions: [(_, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (backwards, batch_first) = (cx.choice("direction", &directions)?, cx.attribute_or("layout", false)?);
    let ((gates, states, defaults), ways) = (cell.outline(), Dim::from(backwards.len()));
    let (activations, clip) = (activations(cx, defaults, backwards.len())?, cx.attribute::<f64>("clip")?);
    ensure!(clip.is_none_or(|clip| clip > 0.0), Invalid, "attribute \"clip\" must be positive");

    let x = cx.input(0)?;
    let (dtype, hidden) = (cx.graph.dtype(x), recurrence.lengths(&cx.graph)?[1].clone());
    let hidden = cx.attribute::<usize>("hidden_size")?.map_or(hidden, Dim::from);
    let x = cx.graph.move_axis(x, usize::from(batch_first), 0).and_then(|x| cx.graph.widen(x))?;
    let ([length, batch, inputs], width) = (cx.graph.axes(x, "the input")?, &hidden * gates);
    for (weights, taken) in [(projection, &inputs), (recurrence, &hidden)] {
        for (found, wanted) in weights.lengths(&cx.graph)?.iter().zip([&ways, taken, &width]) {
            cx.graph.require_equal(
                found,
                wanted,
                "the weights don't fit the directions, the input and the hidden size",
            )?;
        }
    }
    // An optional input, with an axis for the directions first.
    let mut by_way = |index: usize, from: usize, rest: &[Dim], role: &str| {
        let Some(value) = cx.optional(index)? else { return Ok(None) };
        let value = cx.graph.move_axis(value, from, 0)?;
        cx.graph.require_shape(value, &[std::slice::from_ref(&ways), rest].concat(), role)?;
        cx.graph.cast(value, float_type(dtype)).map(Some)
    };
    let (biases, state_shape) = (by_way(3, 0, &[&width * 2], "the bias")?, [batch.clone(), hidden.clone()]);
    let initial =
        (5..5 + states).map(|index| by_way(index, usize::from(batch_first), &state_shape, "an initial state"));
    let initial: Vec<_> = initial.collect::<Result<_>>()?;
    let peepholes = if states == 2 { by_way(7, 0, &[&hidden * 3], "the peepholes")? } else { None };
    let lengths =
        cx.optional(4)?.map(|lengths| checked_lengths(&mut cx.graph, lengths, &length, &batch)).transpose()?;
    let times = cx.graph.iota(&length, 0, 3)?;
    let live = lengths.map(|lengths| cx.graph.binary(Binary::Lt, times, lengths)).transpose()?;

    let (keeps_rows, mut passes) = (cx.wants(0), Vec::new());
    for (way, (&backward, activations)) in backwards.iter().zip(activations.chunks(defaults.len())).enumerate() {
        let g = &mut cx.graph;
        let own = |g: &mut Graph, all: Option<Value>| all.map(|all| g.part(all, 0, way)).transpose();
        let in_order = |g: &mut Graph, sequence: Value| if backward { g.reverse(sequence, 0) } else { Ok(sequence) };
        let mut pass = Pass { cell, way, hidden: &hidden, activations, clip, recurrence, extra: own(g, peepholes)? };
        let bias = own(g, biases)?.map(|biases| pass.merge_biases(g, biases)).transpose()?;
        let inputs = projection.project(g, x, way, &Dim::ZERO, &width).and_then(|inputs| g.plus(inputs, bias))?;
        let state = initial.iter().map(|&all| own(g, all)?.map_or_else(|| g.zeros(g.dtype(x), &state_shape), Ok));
        let state: Vec<_> = state.collect::<Result<_>>()?;
        let (inputs, live) = (in_order(g, inputs)?, live.map(|live| in_order(g, live)).transpose()?);
        let mut results = pass.run(cx, inputs, live, &state, keeps_rows)?;
        if keeps_rows {
            results[states] = in_order(&mut cx.graph, results[states])?;
        }
        passes.push(results);
    }

    let g = &mut cx.graph;
    let mut outputs = vec![x];
    let of_all = |position: usize| passes.iter().map(|results| results[position]).collect::<Vec<_>>();
    if keeps_rows {
        let rows = g.stack(&of_all(states), 1)?;
        outputs[0] = if batch_first { g.move_axis(rows, 2, 0)? } else { rows };
    }
    for position in 0..states {
        let mut last = g.stack(&of_all(position), 0)?;
        if let Some(lengths) = lengths {
            // An empty sequence has no last output.
            last =
                g.map(&[lengths, last], |e, args| e.eq(args[0], 0.0).and_then(|none| e.select(none, 0.0, args[1])))?;
        }
        outputs.push(g.move_axis(last, 0, usize::from(batch_first))?);
    }
    outputs.into_iter().map(|output| g.cast(output, dtype)).collect()
}

/// The sequences' lengths as `i64[1, batch, 1]`. One that is more than `longest` fails the run.
fn checked_lengths(graph: &mut Graph, lengths: Value, longest: &Dim, batch: &Dim) -> Result<Value> {
    graph.require_shape(lengths, std::slice::from_ref(batch), "the sequence lengths")?;
    graph.apply(Op::CheckIndices(longest + 1), &[lengths]).and_then(|lengths| graph.along(lengths, 1, 3))
}
