//! The primitives. Every other operator is a composition of these.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use crate::quant::QuantFormat;
use crate::{
    Attention, Binary, DType, Dim, Expr, Graph, HeadTransform, Layer, Limits, Linear, Literal, Message, Result, Scalar,
    Symbol, Tensor, TensorType,
};

/// What a node computes.
///
/// Each variant's comment starts with its inputs. Indices are `i32` or `i64`; a negative one counts from the end, and one
/// that is out of range fails the run. Where operands *broadcast*, they have one rank, and an axis that is the number 1
/// repeats.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// `()`: one of the graph's inputs.
    Input(TensorType),
    /// `()`: a tensor that is known when the graph is made.
    Constant(Literal),
    /// `()`: the `i64` vector 0, 1, 2, ... of this length.
    Iota(Dim),
    /// `()`: the values of these sizes, as an `i64` vector.
    Sizes(Vec<Dim>),
    /// `(values)`: gives each symbol its value from an `i64` vector. It has no output.
    ReadSizes(Vec<Symbol>),

    /// `(operands...)`: the expression, element by element. There is at least one operand, and they broadcast.
    Map(Expr),

    /// `(x)`: the same elements in this shape.
    Reshape(Vec<Dim>),
    /// `(x)`: axis `i` of the result is axis `order[i]` of `x`.
    Transpose(Vec<usize>),
    /// `(x)`: repeated to this shape of the same rank. Each axis has the new length already, or turns out to be 1.
    Broadcast(Vec<Dim>),
    /// `(x)`: `len` positions along an axis, all of them in range.
    Slice {
        /// The axis.
        axis: usize,
        /// The first position.
        start: Dim,
        /// The number of positions.
        len: Dim,
        /// The distance between positions, which is negative to walk backwards.
        step: i64,
    },
    /// `(parts...)`: joined along this axis.
    Concat(usize),
    /// `(x)`, or `(x, fill)` with a `fill` of rank zero for [`PadMode::Constant`]: grown at both ends of each axis.
    Pad {
        /// How many elements come before and after on each axis. None is negative.
        pads: Vec<(Dim, Dim)>,
        /// Where the new elements come from.
        mode: PadMode,
    },

    /// `(x)`: combined over some axes, which stay with length 1. No elements give [`Reduction::identity`].
    Reduce {
        /// How elements combine.
        kind: Reduction,
        /// In rising order.
        axes: Vec<usize>,
    },
    /// `(x)`: the `i64` position of the extreme along an axis, which stays with length 1. A NaN is the extreme.
    ArgReduce {
        /// The axis, which is not empty.
        axis: usize,
        /// The maximum, or else the minimum.
        largest: bool,
        /// The last of equal extremes, or else the first.
        last: bool,
    },
    /// `(x)` in `f32`: its `u8` codes on the [grid](crate::quant::ByteGrid::spanning) that spans zero and all of it, and that grid's
    /// `f32` scale and `u8` zero point, which have rank zero.
    DynamicQuantize,
    /// `(x)`: each element combined with all before it along an axis.
    Scan {
        /// How elements combine. Not the mean.
        kind: Reduction,
        /// The axis.
        axis: usize,
    },
    /// `(x)`: `(x - mean) / sqrt(variance + epsilon)`, in at least `f32`.
    Normalize {
        /// The axes that the statistics span, in rising order.
        axes: Vec<usize>,
        /// An `f32`.
        epsilon: Scalar,
        /// If false, the mean is taken as zero, which is RMS normalization.
        center: bool,
    },
    /// `(x)`: `exp(x - max) / sum(exp(x - max))` along an axis, in at least `f32`.
    Softmax {
        /// The axis.
        axis: usize,
        /// Gives the logarithm instead.
        log: bool,
    },

    /// `(x, indices)`: `x` with this axis replaced by all the axes of `indices`.
    Gather(usize),
    /// `(x, indices)` of one rank: for each index, the element of `x` at the index's own position, but for this axis.
    GatherElements(usize),
    /// `(indices)`: the same indices as `i64`, checked against an axis of this length and made non-negative.
    CheckIndices(Dim),
    /// `(x, indices, updates)`: `x` with `updates` written, in row-major order, where [`Op::Gather`] would read them.
    Scatter {
        /// The axis that is indexed.
        axis: usize,
        /// How an update joins what is there, if it does not replace it. Not the mean.
        combine: Option<Reduction>,
    },
    /// `(x, indices, updates)`: as [`Op::Scatter`], where [`Op::GatherElements`] would read them.
    ScatterElements {
        /// The axis that is indexed.
        axis: usize,
        /// How an update joins what is there, if it does not replace it. Not the mean.
        combine: Option<Reduction>,
    },
    /// `(cache, rows, starts)`: `cache` extended with zeros along an axis, with `rows` written there from a start on.
    ///
    /// `starts` is an `i64` vector, with one for each position of an earlier first axis or one for all. Rows that would
    /// leave the axis fail the run. Where the cache is a session's state, this writes only the new rows.
    CacheUpdate {
        /// The axis that rows are counted along.
        axis: usize,
        /// Its length in the result, which is at least that in the cache.
        length: Dim,
        /// Whether the cache's own rows from the start on become zeros.
        truncates: bool,
    },
    /// `(x, indices [n, taps], weights [n, taps])`: this axis replaced by `n` weighted sums of its positions. The position
    /// after the last holds zeros.
    Resample(usize),

    /// `(a [.., m, k], b [.., k, n])`: matmuls. The leading axes broadcast.
    MatMul,
    /// `(a [.., m, k], b [.., k, n], a_zero [.., m, 1], b_zero [.., 1, n])`: `(a - a_zero) × (b - b_zero)` in `i32`.
    ///
    /// `a` and `b` are `u8` or `i8`, and the zero points `i32`. With a fifth input, an `f32` `scale [.., 1, n]`, it gives
    /// each sum as an `f32` times its scale. The leading axes broadcast, and so do `m` and `n` of the last three. With
    /// only `a` and `b`, the zero points are zero. The compiler makes it, for a device that asks.
    Int8MatMul,
    /// [`Op::MatMul`] of E4M3 or E5M2 floats, in `f32`. The compiler makes it, for a device that asks.
    Fp8MatMul,
    /// `(x [rows, k], weights...)` and the other [operands](crate::LinearOperands) that its settings announce: `x` times the
    /// transposes of constant matrices, which stay in the format that they are stored in.
    Linear(Linear),
    /// `(blocks [.., bytes])`: the `f32` weights that each row of `u8` holds in this format.
    Dequantize(&'static QuantFormat),
    /// `(x [rows, k], each layer's inputs...)`: `x` taken through the layers in turn. The compiler makes it, for a device
    /// that asks.
    Layers(Vec<Layer>),
    /// `(x [batch, space.., in], w [out, taps.., in / groups])`: cross-correlation with channels last, padded by zeros.
    Conv {
        /// How the taps lie on `x`.
        window: Window,
        /// The number of separate convolutions that the channels are split into.
        groups: usize,
    },
    /// `(x, w, x_zero, w_zero)` and perhaps a scale: [`Op::Conv`] of bytes, as [`Op::Int8MatMul`] is their matmul.
    ///
    /// The last three have the result's rank. `x_zero` is one number that `x` could hold, and the others are one or one for each channel.
    Int8Conv {
        /// How the taps lie on `x`.
        window: Window,
        /// The number of separate convolutions that the channels are split into.
        groups: usize,
    },
    /// `(x [batch, space.., in], w [in, taps.., out / groups])`: the transpose of [`Op::Conv`].
    ///
    /// Position `i` adds tap `t` to position `i * stride + t * dilation - before` of the result. Pads cut the result, and
    /// negative ones extend it with zeros.
    ConvTranspose {
        /// How the taps lie on the result.
        window: Window,
        /// The number of separate convolutions that the channels are split into.
        groups: usize,
    },
    /// `(x [batch, space.., channels])`: each window's sum or maximum. Padding takes no part.
    Pool {
        /// The sum or the maximum.
        kind: Reduction,
        /// The number of taps along each spatial axis.
        taps: Vec<usize>,
        /// How the taps lie on `x`.
        window: Window,
    },
    /// `(q, k, v)` and the other [operands](crate::AttentionOperands) that its settings announce:
    /// `softmax(scale q kᵀ + bias) v`.
    Attention(Attention),
    /// `(cache, keys [tokens, heads, width], values, slots [tokens], the transform's operands...)`: a [paged cache](crate::PAGE)
    /// with each token's key and value in its slot.
    ///
    /// The slots are `i32`, and differ. One that is negative or beyond the cache fails the run. Where the cache is a
    /// session's state, this writes only those slots.
    WritePages(HeadTransform),
    /// `(cache, q [tokens, heads, width], table [pages], starts [tokens], ends [tokens], the transform's operands...)`:
    /// attention to the keys of a [paged cache](crate::PAGE). Neighboring heads share one of the cache's.
    ///
    /// The last three are `i32`. Keys are numbered through the pages that the table lists, and each token sees those from
    /// its start to before its end, both clamped to the table. With none, it gets zeros.
    PagedAttention {
        /// The `f32` factor of the scores.
        scale: Scalar,
        /// What happens to the queries first.
        transform: HeadTransform,
    },

    /// `(x)`: the `i64` positions of the `k` extremes along an axis, best first. Ties go to the lower position, and NaN is
    /// larger than any number.
    TopK {
        /// The axis.
        axis: usize,
        /// At most its length.
        k: Dim,
        /// The largest, or else the smallest.
        largest: bool,
    },
    /// `(mask [n])`: the `i64` positions where a `bool` vector is true. Their number becomes this symbol's value.
    NonZero(Symbol),
    /// `(targets [edges])`: groups edges by the row, out of this many, that each points at.
    ///
    /// Gives `offsets [rows + 1]` and `order [edges]`, both `i64`. Row `r` has the edges
    /// `order[offsets[r]..offsets[r + 1]]`, in their first order.
    SortEdges(Dim),
    /// `(x [entries, ..], offsets [rows + 1])`: row `r` combines `x[offsets[r]..offsets[r + 1]]`.
    ///
    /// The offsets must rise from zero to `entries`. An empty row gives [`Reduction::identity`].
    SegmentReduce(Reduction),
    /// `(offsets [rows + 1])`: the `i64` row of each of this many entries, with offsets as in [`Op::SegmentReduce`].
    EntryRows(Dim),
    /// `(offsets [rows + 1], the message's inputs...)`: [`Op::SegmentReduce`] of float messages.
    Aggregate {
        /// How a row's messages combine.
        kind: Reduction,
        /// What each entry contributes.
        message: Message,
    },
    /// `(w [k, n], offsets [rows + 1], the message's inputs..., operands...)`: an [`Op::Aggregate`] that gives
    /// `[rows, k]`, then a map, then a product with `w`.
    AggregateMatMul {
        /// How a row's messages combine.
        kind: Reduction,
        /// What each entry contributes.
        message: Message,
        /// Argument 0 is the aggregate, and argument `i + 1` is operand `i`, which broadcasts to it.
        finish: Expr,
        /// Whether a last input, `[rows, m]`, is put to the right of the map's result. Then `w` is `[k + m, n]`.
        widened: bool,
    },
    /// `(the message's inputs...)`: each float message summed over its last axis, which stays with length 1.
    ///
    /// Of the product of two gathered operands, this is the sampled dense-dense product.
    MessageSums(Message),

    /// `(condition, captures...)`: the outputs of one of two graphs, which both take the captures as their inputs.
    If {
        /// Runs when the `bool` of rank zero is true.
        then: Shared<Graph>,
        /// Runs when it is false.
        otherwise: Shared<Graph>,
        /// The outputs' types, and the symbols that they define.
        results: Results,
    },
    /// `(trips, condition, carried..., captures...)`: runs a graph at most `trips` times, while the condition holds.
    ///
    /// `trips` is an `i64` and `condition` a `bool`, both of rank zero. The body takes
    /// `(iteration, carried..., captures...)` and gives `(condition, carried..., rows...)`. The node gives the last carried
    /// values, then each row stacked along a new first axis. With no iterations, a row's unknown axes are empty.
    Loop {
        /// Each iteration starts from the sizes outside, so a new symbol in an input's shape may change between them.
        body: Shared<Graph>,
        /// The number of carried values.
        carried: usize,
        /// The outputs' types, and the symbols that they define.
        results: Results,
    },
    /// `(inputs...)`: whatever the operator computes, on the host.
    Custom {
        /// The implementation.
        operator: Shared<dyn CustomOp>,
        /// The outputs' types, and the symbols that they define.
        results: Results,
    },
}

/// How many elements become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum. Floats add in at least `f32`.
    Sum,
    /// The sum over the count. Of no elements, [`Op::Reduce`] gives NaN for floats.
    Mean,
    /// The product.
    Product,
    /// The largest, or NaN if there is one. For `bool`, whether any is true.
    Max,
    /// The smallest, or NaN if there is one. For `bool`, whether all are true.
    Min,
}

impl Reduction {
    /// The value that combining starts from.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum | Self::Mean => Scalar::from_i128(dtype, 0),
            Self::Product => Scalar::from_i128(dtype, 1),
            Self::Max => Scalar::lowest(dtype),
            Self::Min => Scalar::highest(dtype),
        }
    }

    /// The function that joins two elements.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum | Self::Mean => Binary::Add,
            Self::Product => Binary::Mul,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }
}

/// Where padding takes its elements from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PadMode {
    /// One given value.
    Constant,
    /// A mirror on the first and the last element, as often as is needed.
    Reflect,
    /// The nearest element.
    Edge,
    /// The other end, as if the axis were a ring.
    Wrap,
}

/// How a sliding window lies on a tensor, with one entry for each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The distance between windows.
    pub strides: Vec<usize>,
    /// The distance between a window's taps.
    pub dilations: Vec<usize>,
    /// The padding before and after.
    pub pads: Vec<(Dim, Dim)>,
}

impl Window {
    /// Strides and dilations of one, and no padding.
    pub fn plain(rank: usize) -> Self {
        Self { strides: vec![1; rank], dilations: vec![1; rank], pads: vec![(Dim::ZERO, Dim::ZERO); rank] }
    }
}

/// The declared outputs of a node whose types its inputs don't settle.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Results {
    /// The type of each output.
    pub types: Vec<TensorType>,
    /// The symbols that get their values from the outputs' shapes. Each stands alone as one of their axes.
    pub defines: Vec<Symbol>,
}

/// An operator that is written in Rust. It runs on the host, unless a back end knows its type.
pub trait CustomOp: Any + Send + Sync {
    /// Its name, for messages and listings.
    fn name(&self) -> &str;

    /// Computes its outputs. It allocates them under `limits`, and checks the time if it may take long.
    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>>;

    /// Whether it takes and gives strings with their text. One that only moves elements works on their handles.
    fn reads_strings(&self) -> bool {
        true
    }

    /// Whether equal inputs always give equal outputs, so that it may be folded or merged with its twin.
    fn is_pure(&self) -> bool {
        true
    }

    /// The same operator in a form that threads can share, if it has one.
    fn by_rows(&self) -> Option<Arc<dyn RowOp>> {
        None
    }
}

/// A custom operator from one matrix to another, where each row of the result depends only on the same row of the input.
pub trait RowOp: Send + Sync {
    /// The work for one row, where copying an element counts as one.
    fn row_cost(&self) -> usize;

    /// The number of rows that it is best given at once.
    fn block_rows(&self) -> usize;

    /// The scratch memory that it needs for up to this many rows.
    fn scratch_words(&self, rows: usize) -> usize;

    /// A few words on its method.
    fn describe(&self) -> String;

    /// Computes some dense rows. It allocates nothing.
    fn run_rows(&self, rows: usize, input: (DType, &[u8]), output: &mut [u8], scratch: &mut [u64]);
}

/// A shared payload, which equals only itself.
pub struct Shared<T: ?Sized>(pub Arc<T>);

impl<T> From<T> for Shared<T> {
    fn from(payload: T) -> Self {
        Self(Arc::new(payload))
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> Eq for Shared<T> {}

impl<T: ?Sized> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().hash(state);
    }
}

impl<T: ?Sized> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Op {
    /// The symbols that get their values when this node runs.
    pub fn defines(&self) -> &[Symbol] {
        match self {
            Self::ReadSizes(symbols) => symbols,
            Self::NonZero(count) => std::slice::from_ref(count),
            Self::If { results, .. } | Self::Loop { results, .. } | Self::Custom { results, .. } => &results.defines,
            _ => &[],
        }
    }

    /// Whether its result is its input's elements, found by other strides.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Transpose(_) | Self::Broadcast(_) | Self::Slice { .. })
    }

    /// Whether equal inputs and sizes always give equal outputs.
    pub fn is_pure(&self) -> bool {
        match self {
            Self::Input(_) => false,
            Self::Custom { operator, .. } => operator.is_pure(),
            _ => self
                .subgraphs()
                .flat_map(Graph::nodes)
                .all(|node| matches!(node.op, Self::Input(_)) || node.op.is_pure()),
        }
    }

    /// Whether it can be computed ahead of any run, once its inputs are known. A loop can't, as it may never end.
    pub fn is_foldable(&self) -> bool {
        let mut foldable = self.subgraphs().next().is_none() && self.defines().is_empty() && self.is_pure();
        if foldable {
            self.for_each_symbol(&mut |_| foldable = false);
        }
        foldable
    }

    /// The graphs inside it.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        let graphs = match self {
            Self::If { then, otherwise, .. } => [Some(&**then), Some(&**otherwise)],
            Self::Loop { body, .. } => [Some(&**body), None],
            _ => [None, None],
        };
        graphs.into_iter().flatten()
    }

    /// The graphs inside it, for replacing them.
    pub fn subgraphs_mut(&mut self) -> Vec<&mut Shared<Graph>> {
        match self {
            Self::If { then, otherwise, .. } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    /// Every size among its settings, but none inside its subgraphs.
    pub fn dims_mut(&mut self) -> Vec<&mut Dim> {
        match self {
            Self::Input(TensorType { shape: dims, .. })
            | Self::Sizes(dims)
            | Self::Reshape(dims)
            | Self::Broadcast(dims) => dims.iter_mut().collect(),
            Self::Iota(dim) | Self::CheckIndices(dim) | Self::TopK { k: dim, .. } => vec![dim],
            Self::SortEdges(dim) | Self::EntryRows(dim) | Self::CacheUpdate { length: dim, .. } => vec![dim],
            Self::Slice { start, len, .. } => vec![start, len],
            Self::Pad { pads, .. }
            | Self::Conv { window: Window { pads, .. }, .. }
            | Self::Int8Conv { window: Window { pads, .. }, .. }
            | Self::ConvTranspose { window: Window { pads, .. }, .. }
            | Self::Pool { window: Window { pads, .. }, .. } => {
                pads.iter_mut().flat_map(|(before, after)| [before, after]).collect()
            }
            Self::If { results, .. } | Self::Loop { results, .. } | Self::Custom { results, .. } => {
                results.types.iter_mut().flat_map(|ty| &mut ty.shape).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Calls `visit` with every symbol that its settings and its subgraphs mention.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        if !matches!(self, Self::Map(_) | Self::Constant(_)) {
            self.clone().dims_mut().into_iter().for_each(|dim| dim.for_each_symbol(visit));
        }
        for graph in self.subgraphs() {
            graph.nodes().for_each(|node| node.op.for_each_symbol(visit));
            graph.checks().iter().for_each(|check| check.for_each_symbol(visit));
        }
    }
}
