//! Recognizes an operand of a matmul or a convolution that has been dequantized from bytes.

use std::ops::Range;

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Result, Scalar, Value};

use super::elementwise::{Single, Term};
use super::int8_matmul::{operand, uncast};
use super::rewriter::Pass;
use crate::regroup::{permuted, reshape_operand};

/// What the bytes are.
#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    Integers,
    /// A model whose `operands` all have one 16-bit type rounds to that as it dequantizes.
    Floats {
        operands: Option<DType>,
    },
}

/// One side of a matmul: `(bytes - zero) * scale`, then some views.
pub struct Side<'a> {
    pub bytes: Value,
    pub zero: Term,
    pub scale: Term,
    /// Reshapes and transpositions, first to last.
    views: Vec<&'a Node>,
}

pub const BYTES: [DType; 2] = [DType::U8, DType::I8];

/// Whether `term` is known to hold only whole numbers that one of these types can.
pub fn is_valued_in(graph: &Graph, term: Term, dtypes: &[DType]) -> bool {
    let fits = |number: f64| dtypes.iter().any(|&dtype| Scalar::from_f64(dtype, number).to_f64() == number);
    let mut value = match term {
        Term::Number(number) => return fits(number),
        Term::Value(value) => value,
    };
    while let Some(source) =
        uncast(graph, value).or_else(|| graph.producer(value).op.is_view().then(|| graph.producer(value).inputs[0]))
    {
        if !matches!(graph.dtype(value), DType::I32 | DType::F32) {
            break;
        }
        value = source;
    }
    dtypes.contains(&graph.dtype(value))
        || graph.as_constant(value).is_some_and(|tensor| tensor.scalars().all(|number| fits(number.to_f64())))
}

impl Codes {
    fn includes(self, dtype: DType) -> bool {
        if self == Self::Integers { BYTES.contains(&dtype) } else { dtype.is_fp8() }
    }

    /// What `value` was before a rounding that may be left out.
    fn unrounded(self, graph: &Graph, value: Value) -> Value {
        let narrow =
            uncast(graph, value).filter(|&narrow| self == Self::Floats { operands: Some(graph.dtype(narrow)) });
        narrow.and_then(|narrow| uncast(graph, narrow)).filter(|&wide| graph.dtype(wide) == DType::F32).unwrap_or(value)
    }
}

impl<'a> Side<'a> {
    /// The side that `value` is, if its zero point and its scale are the same all along the axes `depth`.
    pub fn find(graph: &'a Graph, mut value: Value, depth: Range<usize>, codes: Codes) -> Option<Self> {
        let (is_float, mut views) = (graph.dtype(value) == DType::F32, Vec::new());
        value = codes.unrounded(graph, value);
        while let node @ Node { op: Op::Reshape(_) | Op::Transpose(_), .. } = graph.producer(value) {
            views.insert(0, node);
            value = codes.unrounded(graph, node.inputs[0]);
        }
        let (shape, mut zero, mut scale) = (graph.shape(value), Term::Number(0.0), Term::Number(1.0));
        if let (true, Some(Single::Binary(Binary::Mul, Term::Value(x), factor))) = (is_float, Single::of(graph, value))
        {
            (value, scale) = (x, factor);
        }
        value = uncast(graph, value).filter(|&whole| graph.dtype(whole) == DType::I32).unwrap_or(value);
        if let Some(Single::Binary(Binary::Sub, Term::Value(x), subtrahend)) = Single::of(graph, value) {
            (value, zero) = (x, subtrahend);
        }
        let bytes = uncast(graph, value).filter(|&bytes| codes.includes(graph.dtype(bytes)))?;
        let side = Self { bytes, zero, scale, views };
        let is_even = |term| match term {
            Term::Number(_) => true,
            Term::Value(parameter) => {
                let shapes = side.shapes(graph, parameter);
                shapes.is_some_and(|shapes| shapes[shapes.len() - 1][depth.clone()].iter().all(|dim| *dim == 1))
            }
        };
        // In `i32` any zero point will do, since everything wraps alike.
        let fits = graph.shape(bytes) == shape && (!is_float || is_valued_in(graph, zero, &BYTES));
        (fits && is_even(zero) && is_even(scale)).then_some(side)
    }

    /// The shape of a zero point or a scale before the views and after each, if it can follow them.
    fn shapes(&self, graph: &Graph, parameter: Value) -> Option<Vec<Vec<Dim>>> {
        let mut shapes = vec![graph.shape(parameter).to_vec()];
        for view in &self.views {
            let shape = &shapes[shapes.len() - 1];
            shapes.push(match &view.op {
                Op::Transpose(order) => permuted(shape, order),
                _ => reshape_operand(shape, graph.shape(view.inputs[0]), graph.shape(view.output()))?,
            });
        }
        Some(shapes)
    }

    /// `term` in the new graph, in `dtype`, as the matmul sees it.
    pub fn viewed(&self, pass: &mut Pass<'_>, term: Term, dtype: DType, rank: usize) -> Result<Value> {
        let Term::Value(old) = term else { return operand(pass, term, dtype, rank) };
        let mut value = operand(pass, term, dtype, rank)?;
        for (view, shape) in self.views.iter().zip(self.shapes(pass.old, old).iter().flat_map(|shapes| &shapes[1..])) {
            value = match &view.op {
                Op::Transpose(order) => pass.transpose(value, order)?,
                _ => pass.reshape(value, shape)?,
            };
        }
        Ok(value)
    }
}
