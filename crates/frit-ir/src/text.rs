//! The text form of a graph: one line for each node.

use std::fmt;

use crate::{Graph, Op, Relation, Window};

/// Prints a slice as `[a, b, c]`.
pub struct List<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", joined(self.0))
    }
}

fn joined(items: impl IntoIterator<Item: fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn lower(setting: impl fmt::Debug) -> String {
    format!("{setting:?}").to_lowercase()
}

/// ` name` if the flag is set.
fn flag(set: bool, name: &str) -> String {
    if set { format!(" {name}") } else { String::new() }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, steps) in [("strides", &self.strides), ("dilations", &self.dilations)] {
            if steps.iter().any(|&step| step != 1) {
                write!(f, " {name}={}", List(steps))?;
            }
        }
        let padded = self.pads.iter().any(|(before, after)| *before != 0 || *after != 0);
        if padded { write!(f, " pads={:?}", self.pads) } else { Ok(()) }
    }
}

impl Op {
    /// The primitive's name, or a custom operator's own.
    pub fn name(&self) -> &str {
        match self {
            Self::Input(_) => "input",
            Self::Constant(_) => "constant",
            Self::Iota(_) => "iota",
            Self::Sizes(_) => "sizes",
            Self::ReadSizes(_) => "read_sizes",
            Self::Map(_) => "map",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Broadcast(_) => "broadcast",
            Self::Slice { .. } => "slice",
            Self::Concat(_) => "concat",
            Self::Pad { .. } => "pad",
            Self::Reduce { .. } => "reduce",
            Self::ArgReduce { .. } => "arg_reduce",
            Self::Scan { .. } => "scan",
            Self::Normalize { .. } => "normalize",
            Self::Softmax { .. } => "softmax",
            Self::Gather(_) => "gather",
            Self::GatherElements(_) => "gather_elements",
            Self::CheckIndices(_) => "check_indices",
            Self::Scatter { .. } => "scatter",
            Self::ScatterElements { .. } => "scatter_elements",
            Self::CacheUpdate { .. } => "cache_update",
            Self::Resample(_) => "resample",
            Self::MatMul => "matmul",
            Self::Fp8MatMul => "fp8_matmul",
            Self::Int8MatMul => "int8_matmul",
            Self::Linear(_) => "linear",
            Self::WritePages(_) => "write_pages",
            Self::PagedAttention { .. } => "paged_attention",
            Self::Dequantize(_) => "dequantize",
            Self::Conv { .. } => "conv",
            Self::Int8Conv { .. } => "int8_conv",
            Self::ConvTranspose { .. } => "conv_transpose",
            Self::Pool { .. } => "pool",
            Self::Attention(_) => "attention",
            Self::TopK { .. } => "top_k",
            Self::NonZero(_) => "non_zero",
            Self::DynamicQuantize => "dynamic_quantize",
            Self::SortEdges(_) => "sort_edges",
            Self::SegmentReduce(_) => "segment_reduce",
            Self::EntryRows(_) => "entry_rows",
            Self::Aggregate { .. } => "aggregate",
            Self::AggregateMatMul { .. } => "aggregate_matmul",
            Self::MessageSums(_) => "message_sums",
            Self::Layers(_) => "layers",
            Self::If { .. } => "if",
            Self::Loop { .. } => "loop",
            Self::Custom { operator, .. } => operator.name(),
        }
    }

    /// The settings that its outputs' types don't show, each after a space.
    fn settings(&self) -> String {
        match self {
            Self::Constant(literal) if literal.0.count() <= 8 => format!(" {{{}}}", joined(literal.0.scalars())),
            Self::Sizes(dims) => format!(" {}", List(dims)),
            Self::ReadSizes(symbols) => format!(" {}", List(symbols)),
            Self::Map(expr) => format!(" {{{expr}}}"),
            Self::Transpose(order) => format!(" {}", List(order)),
            Self::Slice { axis, start, step: 1, .. } => format!(" axis={axis} start={start}"),
            Self::Slice { axis, start, step, .. } => format!(" axis={axis} start={start} step={step}"),
            Self::Concat(axis) | Self::Gather(axis) | Self::GatherElements(axis) | Self::Resample(axis) => {
                format!(" axis={axis}")
            }
            Self::Pad { pads, mode } => format!(" {} {pads:?}", lower(mode)),
            Self::Reduce { kind, axes } => format!(" {} axes={}", lower(kind), List(axes)),
            Self::ArgReduce { axis, largest, last } => {
                format!(" axis={axis}{}{}", flag(*largest, "largest"), flag(*last, "last"))
            }
            Self::Scan { kind, axis } => format!(" {} axis={axis}", lower(kind)),
            Self::Normalize { axes, epsilon, center } => {
                format!(" axes={} epsilon={epsilon}{}", List(axes), flag(!center, "rms"))
            }
            Self::Softmax { axis, log } => format!(" axis={axis}{}", flag(*log, "log")),
            Self::Dequantize(format) => format!(" {format}"),
            Self::Linear(settings) => format!(" {settings}"),
            Self::WritePages(transform) => transform.to_string(),
            Self::PagedAttention { scale, transform } => format!(" scale={scale}{transform}"),
            Self::CacheUpdate { axis, truncates, .. } => format!(" axis={axis}{}", flag(*truncates, "truncates")),
            Self::CheckIndices(bound) => format!(" bound={bound}"),
            Self::Scatter { axis, combine } | Self::ScatterElements { axis, combine } => {
                format!(" axis={axis}{}", flag(combine.is_some(), &combine.map(lower).unwrap_or_default()))
            }
            Self::Conv { window, groups }
            | Self::Int8Conv { window, groups }
            | Self::ConvTranspose { window, groups } => {
                format!("{window}{}", flag(*groups > 1, &format!("groups={groups}")))
            }
            Self::Pool { kind, taps, window } => format!(" {} taps={}{window}", lower(kind), List(taps)),
            Self::Attention(settings) => format!(" {settings}"),
            Self::TopK { axis, largest, .. } => format!(" axis={axis}{}", flag(*largest, "largest")),
            Self::SegmentReduce(kind) => format!(" {}", lower(kind)),
            Self::Aggregate { kind, message } => format!(" {} {message}", lower(kind)),
            Self::AggregateMatMul { kind, message, finish, widened } => {
                format!(" {} {message} finish={{{finish}}}{}", lower(kind), if *widened { " widened" } else { "" })
            }
            Self::MessageSums(message) => format!(" {message}"),
            Self::Layers(layers) => format!(" {}", joined(layers.iter())),
            Self::Loop { carried, .. } => format!(" carried={carried}"),
            _ => String::new(),
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name().escape_debug(), self.settings())
    }
}

impl Graph {
    fn write(&self, f: &mut fmt::Formatter<'_>, indent: &str) -> fmt::Result {
        let mut names = self.inputs().iter().map(|port| &port.name);
        for node in self.nodes() {
            let outputs = joined(node.outputs().map(|value| format!("{value}: {}", self.ty(value))));
            write!(f, "{indent}{outputs}{}{}", if outputs.is_empty() { "" } else { " = " }, node.op)?;
            match &node.op {
                Op::Input(_) => writeln!(f, " {:?}", names.next().map_or("", |name| name))?,
                _ if node.inputs.is_empty() => writeln!(f)?,
                _ => writeln!(f, " ({})", joined(&node.inputs))?,
            }
            for graph in node.op.subgraphs() {
                graph.write(f, &format!("{indent}    "))?;
            }
        }
        for check in self.checks() {
            let relation = if check.relation == Relation::Equal { "==" } else { "<=" };
            writeln!(f, "{indent}check {} {relation} {}", check.left, check.right)?;
        }
        self.outputs().iter().try_for_each(|port| writeln!(f, "{indent}output {:?} = {}", port.name, port.value))
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, "")
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, "")
    }
}
