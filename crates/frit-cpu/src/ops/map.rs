//! Elementwise steps, which include copies.

use frit_ir::{Op, Result, bail};
use frit_simd::{Kernel, Map};

use super::Bound;

pub fn bind(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let Op::Map(expr) = &bound.step.op else { bail!(Internal, "{} is not a map", bound.step.op) };
    Ok(Box::new(Map::new(bound.machine.isa, expr, bound.inputs, &bound.outputs[0], bound.machine.threads())?))
}
