//! What comparing a device with the reference interpreter has found.

use std::fmt;

use serde::Serialize;

/// The outcome of [`bisect`](super::bisect). It prints for people, and serializes as `verify --json` does.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// Whether every output is within the tolerance.
    pub passed: bool,
    /// If one is not, what is to blame. Nothing is, where runs differ from each other.
    pub fault: Option<Fault>,
    /// The device that was judged.
    pub device: String,
    /// Its precision.
    pub precision: String,
    /// The tolerance, in words.
    pub tolerance: String,
    /// The number of steps that were compared.
    pub steps: usize,
    /// The largest L2 error of a step that is within the tolerance.
    pub largest_error: f64,
    /// The first few steps that are not. After each, the reference interpreter goes on from the device's result.
    #[serde(rename = "departures")]
    pub divergences: Vec<Divergence>,
    /// The outputs that are not.
    pub outputs: Vec<WrongOutput>,
    /// Whether the outputs were the same with and without the copies that expose the steps' results.
    pub repeatable: bool,
}

/// What makes the outputs wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Fault {
    /// The model is right before this pass of the compiler, and wrong after it, with no kernel involved.
    Pass {
        /// Its name.
        name: &'static str,
    },
    /// The compiled program is right, and a kernel is wrong for its operands.
    Kernel {
        /// The first step that has such a kernel.
        step: usize,
    },
    /// The passes and the kernels are right, and the model magnifies their rounding errors.
    Rounding,
}

/// A step whose result is not the reference interpreter's.
#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    /// Its position in the program, counting the steps that have nothing to do at these sizes.
    pub step: usize,
    /// The operator, with the work that is fused behind it.
    pub operation: String,
    /// The types that it reads.
    pub inputs: Vec<String>,
    /// The types that it writes.
    pub outputs: Vec<String>,
    /// The nodes of the model that it computes.
    pub origins: Vec<String>,
    /// How its result differs.
    pub difference: String,
    /// Why.
    pub cause: Cause,
    /// The largest finite magnitude among its operands and its right result.
    pub magnitude: f64,
}

/// Why a step diverges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// It gives infinities or NaNs where `f16` can't hold its values.
    Overflow,
    /// It diverges in another way, even on the operands that the device gave it.
    Step,
    /// It is right for the operands that the device gave it, whose small errors it magnifies or adds to.
    Inherited,
}

/// An output that is not the reference interpreter's.
#[derive(Clone, Debug, Serialize)]
pub struct WrongOutput {
    /// Its name.
    pub name: String,
    /// How it differs.
    pub difference: String,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, inputs, outputs, origins, difference, magnitude, .. } = self;
        writeln!(f, "  step    {operation} ({}) -> {}", inputs.join(", "), outputs.join(", "))?;
        if !origins.is_empty() {
            writeln!(f, "  nodes   {}", origins.join(", "))?;
        }
        writeln!(f, "  result  {difference}")?;
        match self.cause {
            Cause::Overflow => {
                writeln!(f, "  cause   overflow: its values reach {magnitude:.3e}, and f16 ends at 65504")
            }
            Cause::Step => writeln!(f, "  cause   the step itself: it diverges on the device's own operands too"),
            Cause::Inherited => {
                writeln!(
                    f,
                    "  cause   earlier errors, each within the tolerance: it is right for the operands that it got"
                )
            }
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, precision, tolerance, steps, largest_error, .. } = self;
        writeln!(f, "{device} in {precision} against the reference interpreter, within {tolerance}")?;
        match self.divergences.split_first() {
            None => writeln!(f, "no divergence in {steps} steps; the largest L2 error is {largest_error:.1e}")?,
            Some((first, later)) => {
                write!(f, "first divergence at step {}\n{first}", first.step)?;
                for Divergence { step, operation, origins, .. } in later {
                    let what = if origins.is_empty() { operation.clone() } else { crate::explain::some_of(origins) };
                    writeln!(f, "another at step {step}: {what}")?;
                }
            }
        }
        for WrongOutput { name, difference } in &self.outputs {
            writeln!(f, "output {name:?}: {difference}")?;
        }
        if !self.repeatable {
            writeln!(f, "the outputs changed when the steps were watched: the model is random, or a kernel varies")?;
        }
        match self.fault {
            Some(Fault::Pass { name }) => {
                write!(f, "failed: the compiler's pass {name:?} changes the outputs, even with no kernel involved")
            }
            Some(Fault::Kernel { step }) => {
                write!(f, "failed: the compiler's passes are right, and the kernel of step {step} is at fault")
            }
            Some(Fault::Rounding) => {
                f.write_str("failed: no pass or kernel is wrong, but the model magnifies rounding")
            }
            None if !self.passed => f.write_str("failed"),
            None if self.divergences.is_empty() => f.write_str("passed"),
            None => f.write_str("passed: no divergence reaches the outputs"),
        }
    }
}
