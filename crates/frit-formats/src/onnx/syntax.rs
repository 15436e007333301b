//! A loaded model: its graphs in running order, with every tensor decoded.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use frit_ir::{Dim, Error, Graph, Limits, Op, Reduction, Result, Scalar, Tensor, Value};

use super::tensor::{densify, distinct_offsets};
use super::types::Port;

/// The version of each operator domain that a model or a function uses. The default domain is `""`.
pub(crate) type Opsets = BTreeMap<String, i64>;

/// An initializer, or the value of a tensor attribute.
#[derive(Debug)]
pub(crate) enum Weight {
    Dense(Tensor),
    Sparse(Box<SparseWeight>),
    /// One of an unsupported type, which matters only if it is used.
    Refused(Error),
}

/// A sparse matrix of up to this many elements is made dense at once, so that operators can read it as a setting.
const SMALL_MATRIX: usize = 4096;

/// It may be far larger than its file, so it is filled in once a memory limit is known.
#[derive(Debug)]
pub(crate) struct SparseWeight {
    pub values: Tensor,
    pub positions: Tensor,
    pub shape: Vec<usize>,
    pub dense: OnceLock<Tensor>,
    /// The row-major position of each value, if they all differ.
    pub offsets: OnceLock<Option<Tensor>>,
}

impl Weight {
    /// Adds it to a graph. A large sparse matrix is spelled as a scatter, which the compiler need not carry out.
    pub fn add_to(&self, graph: &mut Graph, limits: &Limits) -> Result<Value> {
        if let Self::Sparse(sparse) = self
            && let SparseWeight { values, positions, shape, offsets, .. } = &**sparse
            && let &[rows, columns] = &shape[..]
            && rows.saturating_mul(columns) > SMALL_MATRIX
            && values.rank() == 1
            && values.dtype().is_float()
            && values.dtype().has_arithmetic()
            && let Some(offsets) = offsets.get_or_init(|| distinct_offsets(values, positions, shape))
        {
            let shape = [Dim::from(rows), Dim::from(columns)];
            let zeros = graph.fill(Scalar::from_i128(values.dtype(), 0), &[Dim::product(&shape)])?;
            let inputs = [zeros, graph.constant(offsets.clone())?, graph.constant(values.clone())?];
            let flat = graph.apply(Op::Scatter { axis: 0, combine: Some(Reduction::Sum) }, &inputs)?;
            return graph.reshape(flat, &shape);
        }
        graph.constant(self.tensor(limits)?.clone())
    }

    /// Its elements, which are the same memory on every call.
    pub fn tensor(&self, limits: &Limits) -> Result<&Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Sparse(sparse) => {
                let SparseWeight { values, positions, shape, dense, .. } = &**sparse;
                match dense.get() {
                    Some(tensor) => Ok(tensor),
                    None => densify(values, positions, shape, limits).map(|tensor| dense.get_or_init(|| tensor)),
                }
            }
            Self::Refused(error) => Err(error.clone()),
        }
    }
}

#[derive(Debug)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Box<Weight>),
    Body(Box<Body>),
    /// In a function, the caller's attribute of this name.
    Reference(String),
    /// A type, or a list of tensors or graphs, which no operator reads.
    Other,
}

#[derive(Debug)]
pub(crate) struct Node {
    /// Says which node it is, in errors and on the nodes made from it.
    pub label: Arc<str>,
    pub operator: OperatorName,
    /// An empty name is an input that is left out. The same goes for outputs.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
    /// Whether any output of its graph depends on it.
    pub is_needed: bool,
}

impl Node {
    /// The graphs among its attributes.
    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.attributes.iter().filter_map(|(_, value)| if let Attribute::Body(b) = value { Some(&**b) } else { None })
    }

    /// The names that it reads, itself or from inside its graphs.
    pub fn reads(&self) -> impl Iterator<Item = &str> {
        let captures = self.bodies().flat_map(|body| &body.captures);
        self.inputs.iter().chain(captures).map(String::as_str).filter(|name| !name.is_empty())
    }
}

/// What a node calls: an operator, or a function of the model.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OperatorName {
    pub domain: String,
    pub name: String,
    pub overload: String,
}

impl fmt::Display for OperatorName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.domain.is_empty() {
            write!(f, "{}.", self.domain.escape_debug())?;
        }
        write!(f, "{}", self.name.escape_debug())
    }
}

/// The main graph, a graph attribute, or the inside of a function.
#[derive(Debug)]
pub(crate) struct Body {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub weights: Vec<(String, Weight)>,
    /// Each comes after those whose outputs it reads.
    pub nodes: Vec<Node>,
    /// The names that it reads from the graphs around it.
    pub captures: Vec<String>,
}

impl Body {
    pub fn captured_names(&self) -> Vec<&str> {
        self.captures.iter().map(String::as_str).collect()
    }
}

/// A function that the model defines.
#[derive(Debug)]
pub(crate) struct Function {
    pub body: Body,
    pub defaults: Vec<(String, Attribute)>,
    pub opsets: Opsets,
}

#[cfg(test)]
mod tests {
    use frit_ir::eval::evaluate;

    use super::*;

    fn sparse(shape: [usize; 2], positions: [i64; 3]) -> Weight {
        let (values, positions) = (Tensor::vector(vec![1f32, 2.0, 3.0]), Tensor::vector(positions.to_vec()));
        let (dense, offsets) = Default::default();
        Weight::Sparse(Box::new(SparseWeight { values, positions, shape: shape.into(), dense, offsets }))
    }

    #[test]
    fn a_repeated_position_is_refused() {
        for shape in [[90, 70], [9, 70]] {
            let error = sparse(shape, [77, 600, 77]).add_to(&mut Graph::new(), &Limits::default()).unwrap_err();
            assert!(error.to_string().contains("element 77 more than once"), "{error}");
        }
    }

    #[test]
    fn a_large_sparse_matrix_is_a_scatter() {
        let limits = Limits::default();
        for (shape, is_scatter) in [([90, 70], true), ([9, 70], false)] {
            let weight = sparse(shape, [77, 600, 5]);
            let mut graph = Graph::new();
            let value = weight.add_to(&mut graph, &limits).unwrap();
            graph.output("y", value);
            assert_eq!(graph.as_constant(value).is_none(), is_scatter);
            assert!(evaluate(&graph, &[], &limits).unwrap()[0] == *weight.tensor(&limits).unwrap());
        }
    }
}
