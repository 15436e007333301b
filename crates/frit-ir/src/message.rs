//! What each entry of a sparse matrix, or each edge of a graph, contributes to a result.

use std::fmt;

use crate::Expr;

/// An expression of operands whose first axis numbers the entries, and which broadcast as those of a map do.
///
/// A plain operand is one input of its node. A *gathered* one is two: a table, and for each entry the index of the
/// table's row that it reads. No kernel stores the gathered rows, nor the messages.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Message {
    /// Argument `i` is operand `i`.
    pub expr: Expr,
    /// For each operand, whether it is gathered.
    pub gathered: Vec<bool>,
}

impl Message {
    /// The number of inputs that it takes.
    pub fn input_count(&self) -> usize {
        self.gathered.iter().map(|&gathered| 1 + usize::from(gathered)).sum()
    }

    /// For each operand, its position among the message's inputs, and that of its indices if it is gathered.
    pub fn operands(&self) -> impl Iterator<Item = (usize, Option<usize>)> {
        self.gathered.iter().scan(0, |next, &gathered| {
            let position = std::mem::replace(next, *next + 1 + usize::from(gathered));
            Some((position, gathered.then_some(position + 1)))
        })
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", self.expr)?;
        let gathered = self.gathered.iter().enumerate().filter(|(_, gathered)| **gathered);
        gathered.enumerate().try_for_each(|(count, (operand, _))| {
            write!(f, "{}${operand}", if count == 0 { " gathering " } else { "," })
        })
    }
}
