//! Writes the values of sizes into a tensor.

use frit_ir::{Op, Result, bail};
use frit_simd::{Fault, Kernel, Task};

use super::Bound;

struct Values {
    values: Vec<i64>,
    stride: isize,
}

pub fn bind(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let Op::Sizes(dims) = &bound.step.op else { bail!(Internal, "{} gives no sizes", bound.step.op) };
    let values = dims.iter().map(|dim| bound.sizes.value(dim)).collect::<Result<_>>()?;
    Ok(Box::new(Values { values, stride: bound.outputs[0].strides[0] }))
}

// SAFETY: each task writes the few values alone.
unsafe impl Kernel for Values {
    fn tasks(&self, _: usize) -> usize {
        1
    }

    fn describe(&self) -> String {
        "known at binding".to_owned()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        for (&value, position) in self.values.iter().zip(0..) {
            // SAFETY: the one operand is an aligned `i64` vector with this stride and a place for each value.
            unsafe { task.operands[0].cast::<i64>().offset(position * self.stride).write(value) };
        }
        Ok(())
    }
}
