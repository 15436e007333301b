//! A user's kernel as a step of a program.

use frit_compiler::View;
use frit_ir::{CustomOp, Dim, Error, ErrorKind, Expr, Result, Scalar, ensure};

use super::{Code, Lowering, map};
use crate::lang::Parameter;
use crate::user::{General, Instance};

pub fn general(l: &mut Lowering<'_>, general: &General) -> Result<()> {
    let (step, name, mut kernel) = (l.step, general.name(), general.kernel().clone());
    // The host cannot take its place, so what the device lacks must not pass for a reason to fall back.
    l.capabilities
        .check(&kernel)
        .map_err(|error| Error::new(ErrorKind::Device, format!("kernel {name:?}: {error}")))?;
    let Instance { declared, groups } = general.instance(step.inputs.iter().map(|view| &view.shape[..]));
    let views = declared.in_order(&step.inputs, &step.outputs)?;
    let is_plain = |view: &&View| view.is_dense() && view.offset == 0 && l.storage(view) == view.dtype;
    ensure!(views.iter().all(is_plain), Internal, "kernel {name:?} is given a tensor that is not stored as declared");

    // A view may be only the start of its buffer, so indices are checked against the view's length.
    let mut counts = views.iter().map(|view| Dim::product(&view.shape));
    let slots = kernel.interface.buffers.iter();
    let counts: Vec<_> = slots.map(|slot| if slot.is_faults { None } else { counts.next() }).collect();
    let (mut own, mut arguments) = (declared.arguments.iter(), Vec::new());
    for parameter in &mut kernel.interface.parameters {
        match *parameter {
            Parameter::Argument => arguments.extend(own.next().cloned()),
            Parameter::Length(buffer) => arguments.extend(counts[buffer].clone()),
            Parameter::Tag => continue,
        }
        *parameter = Parameter::Argument;
    }

    // What it does not write would otherwise be whatever the arena held.
    for output in &step.outputs {
        map::map(l, &Expr::build(&[], |e, _| Ok(e.constant(Scalar::from_bits(output.dtype, 0))))?, &[], output)?;
    }
    let (description, buffers) = (format!("kernel {name:?}"), views.iter().map(|view| view.buffer).collect());
    l.add_launch(Code::Kernel(kernel), &description, groups, (buffers, arguments));
    Ok(())
}
