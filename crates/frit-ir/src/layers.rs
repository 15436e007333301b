//! The parts of an [`Op::Layers`](crate::Op::Layers).

use std::fmt;

use crate::Expr;

/// A product by a weight and a map after it, done once for each of a stack of weights.
///
/// Its inputs are `weights [repeats, k, n]`, and then its operands, which broadcast to `[repeats, rows, n]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    /// Argument 0 is the product, argument 1 its left side if that is as wide, and argument `i + 2` is operand `i`.
    pub finish: Expr,
    /// The number of operands.
    pub operands: usize,
}

impl Layer {
    /// Each layer with its weights and its operands, for as far as `inputs` reach.
    pub fn with_inputs<'a, T>(
        layers: &'a [Self],
        mut inputs: &'a [T],
    ) -> impl Iterator<Item = (&'a Self, &'a T, &'a [T])> {
        layers.iter().map_while(move |layer| {
            let (weights, rest) = inputs.split_first()?;
            let (operands, rest) = rest.split_at_checked(layer.operands)?;
            inputs = rest;
            Some((layer, weights, operands))
        })
    }

    /// Whether its map reads the product's left side.
    pub fn skips(&self) -> bool {
        self.finish.args().any(|(position, _)| position == 1)
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", self.finish)
    }
}
