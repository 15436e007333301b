//! A program with its weights packed: what all sessions share.

use std::sync::Arc;

use frit_compiler::plan::MemoryPlanner;
use frit_compiler::{Executable, Home, Program, Step, View};
use frit_ir::{Context, ErrorKind, Op, Result, Tensor};

use crate::ops::{self, Prepared};
use crate::row_tiling::{self, Block};
use crate::runner::Runner;
use crate::weights::Loader;
use crate::{Machine, bf16};

/// How a step runs.
pub enum Method {
    Kernel(Box<dyn Prepared>),
    /// On the calling thread, on dense copies of its operands. Control flow has its subprograms here.
    ///
    /// One whose constants can't be computed keeps that error until it is called, which may be never.
    Host(Vec<Result<Arc<Loaded>>>),
}

pub struct Loaded {
    pub machine: Machine,
    pub program: Program,
    pub planner: MemoryPlanner,
    /// One for each step.
    pub methods: Vec<Method>,
    /// The steps that may run a line of an image at a time.
    pub blocks: Vec<Block>,
    /// See [`Program::first_duplicates`].
    pub duplicates: Vec<usize>,
    /// For each buffer, its elements if it is a weight that some step reads as it is.
    pub weights: Vec<Option<Arc<Tensor>>>,
    /// The size of the weights, those of subprograms included.
    pub weight_bytes: usize,
    _workers: frit_simd::Lease,
}

impl Method {
    /// The views that the step gets pointers to.
    pub fn operands<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = (usize, &'a View)> {
        let is_packed = move |position| matches!(self, Self::Kernel(kernel) if position < step.inputs.len() && kernel.holds(position));
        step.views().enumerate().filter(move |&(position, _)| !is_packed(position))
    }
}

impl Loaded {
    pub fn new(mut program: Program, loader: &mut Loader<'_>) -> Result<Arc<Self>> {
        let (bytes_before, _workers) = (loader.bytes, loader.machine.pool.lease());
        bf16::spell_casts(&mut program)?;
        let mut methods = Vec::with_capacity(program.steps.len());
        for position in 0..program.steps.len() {
            let subprograms = std::mem::take(&mut program.steps[position].subprograms);
            let step = &program.steps[position];
            methods.push(match ops::prepare(&program, step, loader).context(|| step.label())? {
                Some(prepared) => Method::Kernel(prepared),
                None => {
                    let load = |inner| match Self::new(inner, loader) {
                        Err(error) if error.kind() != ErrorKind::Input => Err(error),
                        outcome => Ok(outcome),
                    };
                    Method::Host(subprograms.into_iter().map(load).collect::<Result<_>>()?)
                }
            });
        }

        // For each buffer that is read as it is, whether it must be aligned.
        let mut needs = vec![None; program.buffers.len()];
        for (step, method) in program.steps.iter().zip(&methods) {
            for (position, view) in method.operands(step) {
                let any_address = matches!((&step.op, position), (Op::Map(_), _) | (Op::Gather(_), 0));
                *needs[view.buffer.0].get_or_insert(false) |= !any_address;
            }
        }
        let weights = program.buffers.iter().zip(needs).map(|(buffer, needs)| match (&buffer.home, needs) {
            (Home::Weight(weight), Some(needs_alignment)) => loader.plain(weight, needs_alignment).map(Some),
            _ => Ok(None),
        });
        let weights = weights.collect::<Result<_>>()?;
        let (blocks, weight_bytes) = (row_tiling::blocks(&program, &methods), loader.bytes - bytes_before);
        let planner =
            MemoryPlanner::with_runs(&program, &Vec::from_iter(blocks.iter().map(|block| block.steps.clone())));
        let duplicates = program.first_duplicates();
        Ok(Arc::new(Self {
            machine: loader.machine,
            program,
            planner,
            methods,
            blocks,
            duplicates,
            weights,
            weight_bytes,
            _workers,
        }))
    }
}

impl Executable for Loaded {
    fn runner(self: Arc<Self>) -> Box<dyn frit_compiler::Runner> {
        Box::new(Runner::new(self))
    }
}
