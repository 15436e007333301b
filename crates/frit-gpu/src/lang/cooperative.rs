//! Cooperative matrices, which are how Vulkan reaches tensor cores. See [`Capabilities::cooperative_matrices`].
//!
//! A warp holds a *fragment* of 16 by 16 elements in a layout that only the driver knows. Factors are `f16`, and come from shared
//! memory, which their kernel can read in no other way. Sums are `f32`, and leave through the *board*, a shared array of floats.
//!
//! [`Capabilities::cooperative_matrices`]: crate::Capabilities::cooperative_matrices

use frit_ir::DType;

use super::{Builder, Memory, Statement, Term, Value};

/// The side of a fragment.
pub const FRAGMENT: usize = 16;

/// A matrix that a warp holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fragment(pub(crate) usize);

/// Which factor some lines in shared memory are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lines {
    /// The left side's rows.
    LeftRows,
    /// The right side's rows.
    RightRows,
    /// The right side's columns.
    RightColumns,
}

/// An operation of a whole warp. The [`Builder`] method that adds it says what it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cooperation {
    Zero,
    Clear,
    Load { lines: Lines, pitch: usize, start: Term },
    MultiplyAdd([Fragment; 2]),
    Post { pitch: usize, start: Term },
}

impl Builder {
    fn cooperate(&self, fragment: Option<Fragment>, operation: Cooperation) -> Fragment {
        let fragment = fragment.unwrap_or_else(|| Fragment(self.local(DType::U32)));
        self.state().kernel.needs.cooperative_matrices = true;
        self.push(Statement::Cooperate(fragment, operation));
        fragment
    }

    /// Sums that start at zero.
    pub fn zero_fragment(&self) -> Fragment {
        self.cooperate(None, Cooperation::Zero)
    }

    /// Sets sums back to zero.
    pub fn clear_fragment(&self, sums: Fragment) {
        self.cooperate(Some(sums), Cooperation::Clear);
    }

    /// A factor whose first line starts at this access of 16 bytes, and whose lines are `pitch` accesses apart.
    pub fn load_fragment<'k>(
        &'k self,
        (shared, index): (Memory<'k>, Value<'k>),
        lines: Lines,
        pitch: usize,
    ) -> Fragment {
        self.cooperate(None, Cooperation::Load { lines, pitch: 4 * pitch, start: shared.locate(index).0.index })
    }

    /// Adds the product of two factors to some sums.
    pub fn multiply_fragments(&self, sums: Fragment, factors: [Fragment; 2]) {
        self.cooperate(Some(sums), Cooperation::MultiplyAdd(factors));
    }

    /// Asks the driver to unroll no loop. NVIDIA's unrolls each loop on fragments eight times, so a long one outgrows the instruction cache.
    pub(crate) fn keep_loops_rolled(&self) {
        self.state().kernel.interface.keeps_loops_rolled = true;
    }

    /// Gives the board this many floats.
    pub fn reserve_board(&self, floats: usize) {
        self.state().kernel.interface.board_floats = floats;
    }

    /// Writes sums to the board, in rows that are `pitch` apart. That and `start` are multiples of 4.
    pub fn post(&self, sums: Fragment, start: Value<'_>, pitch: usize) {
        self.cooperate(Some(sums), Cooperation::Post { pitch, start: self.term(start) });
    }

    /// A float on the board. A barrier must have passed since it was posted.
    pub fn read_board(&self, index: Value<'_>) -> Value<'_> {
        let result = self.local(DType::F32);
        self.push(Statement::ReadBoard { result, index: self.term(index) });
        Value { k: self, term: Term::Local(result), dtype: DType::F32 }
    }
}
