//! Step deduplication. A model's layers repeat, so a back end generates, binds and tunes each distinct step once.

use std::mem::{Discriminant, discriminant};

use frit_ir::{DType, Dim, Expr, Op};
use rustc_hash::FxHashMap;

use crate::{BufferId, Home, Program, Step, View};

/// All that a kernel may know of a step.
#[derive(PartialEq, Eq, Hash)]
struct Outline<'a> {
    op: &'a Op,
    epilogue: Option<&'a Expr>,
    inputs: usize,
    overwrites: Option<usize>,
    /// Each view names its buffer by the first view that shares it.
    views: Vec<(View, DType, &'a Dim, Discriminant<Home>)>,
}

impl<'a> Outline<'a> {
    fn of(program: &'a Program, step: &'a Step) -> Self {
        let outline = |view: &View| {
            let (buffer, first) = (program.buffer(view), step.views().position(|other| other.buffer == view.buffer));
            let view = View { buffer: BufferId(first.unwrap_or(0)), ..view.clone() };
            (view, buffer.dtype, &buffer.count, discriminant(&buffer.home))
        };
        Self {
            op: &step.op,
            epilogue: step.epilogue.as_ref().map(|epilogue| &epilogue.expr),
            inputs: step.inputs.len(),
            overwrites: step.overwrites,
            views: step.views().map(outline).collect(),
        }
    }
}

impl Program {
    /// For each step, the position of the first that differs from it only in which buffers it touches.
    #[expect(clippy::mutable_key_type, reason = "an operator hashes its subgraphs by their addresses")]
    pub fn first_duplicates(&self) -> Vec<usize> {
        let mut firsts = FxHashMap::default();
        let first = |(position, step)| *firsts.entry(Outline::of(self, step)).or_insert(position);
        self.steps.iter().enumerate().map(first).collect()
    }
}
