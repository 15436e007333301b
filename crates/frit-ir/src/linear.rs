//! The settings, the operands and the type rule of an [`Op::Linear`](crate::Op::Linear).

use std::fmt;

use crate::quant::{GROUP_UNIT, QuantFormat};
use crate::{Assumptions, DType, Dim, Expr, Result, Scalar, TensorType, bail, ensure, error};

/// How a matrix of weights is stored. It has a row for each output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// One input: `[outputs, inputs]` of `f32`, `f16` or `bf16`.
    Floats,
    /// One input: `u8 [outputs, bytes]`, with blocks of this format.
    Blocks(&'static QuantFormat),
    /// Three inputs: the blocks of a [bare](QuantFormat::is_bare) format, and then a `zero` and a `scale`. Each of those is
    /// `f32 [outputs, groups]`, and cuts a row into its own equal groups. A weight is `(level - zero) * scale`.
    Grid(&'static QuantFormat),
}

/// A linear layer whose weights stay as they are stored: `x` times the transpose of each matrix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Linear {
    /// Their results lie side by side, unless there is a gate.
    pub matrices: Vec<Encoding>,
    /// Whether the model's file lets `x` be rounded to 8 bits, with a scale for each 32 neighbors.
    pub allows_int8: bool,
    /// If set, `x` is first RMS-normalized with this `f32` epsilon, and multiplied by a [gain](LinearOperands::gain).
    pub norm: Option<Scalar>,
    /// If set, there are two matrices of one shape, and the result is this function of their two results.
    pub gate: Option<Expr>,
    /// Whether each matrix is a stack, from which each row of `x` takes [its expert](LinearOperands::experts).
    pub has_experts: bool,
}

/// One matrix among the inputs of a [`Linear`].
#[derive(Clone, Copy, Debug)]
pub struct Matrix<T> {
    /// How it is stored.
    pub encoding: Encoding,
    /// Its floats or its blocks.
    pub weights: T,
    /// The zero points and the scales of an [`Encoding::Grid`].
    pub grid: Option<[T; 2]>,
}

/// The inputs of a [`Linear`], in their order.
#[derive(Clone, Debug)]
pub struct LinearOperands<T> {
    /// Floats, `[rows, inputs]`.
    pub x: T,
    /// The weights.
    pub matrices: Vec<Matrix<T>>,
    /// `[inputs]`, in the type of `x`.
    pub gain: Option<T>,
    /// `i32 [rows]`. A negative one counts from the end, and one that is out of range fails the run.
    pub experts: Option<T>,
}

impl Encoding {
    /// The format of its blocks.
    pub fn format(self) -> Option<&'static QuantFormat> {
        match self {
            Self::Floats => None,
            Self::Blocks(format) | Self::Grid(format) => Some(format),
        }
    }
}

impl Matrix<&TensorType> {
    /// The shape of its weights, once they are decoded. Quantized rows and their groups are multiples of [`GROUP_UNIT`].
    pub fn shape(&self) -> Result<Vec<Dim>> {
        let Some(format) = self.encoding.format() else {
            let is_float = matches!(self.weights.dtype, DType::F32 | DType::F16 | DType::BF16);
            ensure!(is_float, Invalid, "weights must be f32, f16 or bf16, not {}", self.weights.dtype);
            return Ok(self.weights.shape.clone());
        };
        let shape = format.decoded_type(self.weights)?.shape;
        let [.., n, k] = &shape[..] else { bail!(Invalid, "{} is not a matrix", self.weights) };
        let is_cut_into = |groups: usize| {
            let units = k.as_usize().filter(|k| k.is_multiple_of(GROUP_UNIT)).map(|k| k / GROUP_UNIT);
            groups > 0 && units.is_some_and(|units| units > 0 && units.is_multiple_of(groups))
        };
        ensure!(is_cut_into(1), Invalid, "rows of {k} weights are not a positive multiple of {GROUP_UNIT}");
        for ty in self.grid.iter().flatten() {
            ensure!(format.is_bare() && shape.len() == 2, Invalid, "{format} takes no such scales");
            let fits =
                matches!(&ty.shape[..], [rows, groups] if rows == n && groups.as_usize().is_some_and(is_cut_into));
            ensure!(fits && ty.dtype == DType::F32, Invalid, "{ty} is no zero point or scale for {n} rows of {k}");
        }
        Ok(shape)
    }
}

impl Linear {
    /// One matrix, and nothing else.
    pub fn new(encoding: Encoding) -> Self {
        Self { matrices: vec![encoding], allows_int8: false, norm: None, gate: None, has_experts: false }
    }

    /// Names a node's inputs, or whatever else there is one of for each.
    pub fn operands<T>(&self, inputs: impl IntoIterator<Item = T>) -> Result<LinearOperands<T>> {
        let wrong = || error!(Invalid, "a linear layer has the wrong number of inputs");
        let mut inputs = inputs.into_iter();
        let mut next = || inputs.next().ok_or_else(wrong);
        let (x, mut matrices) = (next()?, Vec::new());
        for &encoding in &self.matrices {
            let weights = next()?;
            let grid = if let Encoding::Grid(_) = encoding { Some([next()?, next()?]) } else { None };
            matrices.push(Matrix { encoding, weights, grid });
        }
        let (gain, experts) = (self.norm.map(|_| next()).transpose()?, self.has_experts.then(next).transpose()?);
        if inputs.next().is_none() { Ok(LinearOperands { x, matrices, gain, experts }) } else { Err(wrong()) }
    }

    /// Whether it has one matrix, and nothing else.
    pub fn is_plain(&self) -> bool {
        self.matrices.len() == 1 && self.norm.is_none() && !self.has_experts
    }

    /// Whether the input at `position` belongs to a matrix.
    pub fn is_matrix_input(&self, position: usize) -> bool {
        let inputs = |encoding: &Encoding| if let Encoding::Grid(_) = encoding { 3 } else { 1 };
        (1..=self.matrices.iter().map(inputs).sum()).contains(&position)
    }

    pub(crate) fn result(&self, inputs: &[&TensorType], assume: &mut Assumptions) -> Result<TensorType> {
        let LinearOperands { x, matrices, gain, experts } = self.operands(inputs.iter().copied())?;
        let ([rows, depth], true) = (&x.shape[..], x.dtype.is_float() && x.dtype.has_arithmetic()) else {
            bail!(Invalid, "a linear layer takes a matrix of floats, not {x}")
        };
        let shapes = matrices.iter().map(Matrix::shape).collect::<Result<Vec<_>>>()?;
        let stacked = usize::from(self.has_experts);
        ensure!(!shapes.is_empty(), Invalid, "a linear layer has no weights");
        for (shape, Matrix { weights, .. }) in shapes.iter().zip(&matrices) {
            let is_fixed = shape.iter().all(|dim| dim.as_usize().is_some_and(|length| length > 0));
            let fits = is_fixed && shape.len() == stacked + 2 && shape[..stacked] == shapes[0][..stacked];
            ensure!(fits, Invalid, "{weights} can't be the weights of this linear layer");
            let inputs = &shape[stacked + 1];
            assume.equal(depth, inputs, format_args!("cannot multiply {x} by weights that take {inputs} inputs"))?;
        }
        if let Some(gain) = gain {
            ensure!(gain.dtype == x.dtype && gain.rank() == 1, Invalid, "{gain} is no gain for {x}");
            assume.equal(depth, &gain.shape[0], "the gain and the rows differ in length")?;
        }
        if let Some(experts) = experts {
            ensure!(experts.dtype == DType::I32 && experts.rank() == 1, Invalid, "{experts} is no vector of i32");
            assume.equal(rows, &experts.shape[0], "the rows and their experts differ in number")?;
        }
        let Some(gate) = &self.gate else {
            return Ok(x.with_axis(1, shapes.iter().fold(Dim::ZERO, |sum, shape| sum + &shape[stacked])));
        };
        let is_of_results = gate.dtype() == x.dtype && gate.args().all(|(at, dtype)| at < 2 && dtype == x.dtype);
        let is_pair = matches!(&shapes[..], [first, second] if first == second);
        ensure!(is_of_results && is_pair, Invalid, "a gate joins the results of two matrices of one shape");
        Ok(x.with_axis(1, &shapes[0][stacked]))
    }
}

impl fmt::Display for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.matrices.iter().map(|encoding| encoding.format().map_or("floats", QuantFormat::name));
        f.write_str(&names.collect::<Vec<_>>().join("+"))?;
        let flags = [(self.allows_int8, " int8"), (self.has_experts, " experts")];
        flags.into_iter().filter(|&(is_set, _)| is_set).try_for_each(|(_, flag)| f.write_str(flag))?;
        self.norm.iter().try_for_each(|epsilon| write!(f, " rms_epsilon={epsilon}"))?;
        self.gate.iter().try_for_each(|gate| write!(f, " gate={{{gate}}}"))
    }
}
