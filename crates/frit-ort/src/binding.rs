//! `OrtIoBinding`: inputs and outputs that are named ahead of a run, and may stay on a GPU.

use std::ffi::c_char;
use std::ptr;
use std::sync::{Arc, Mutex};

use frit_ort_core::{Error, Result};
use ort_sys::OrtValue;

use crate::allocator::Allocator;
use crate::ffi::{IntoC, Out, handles, lock};
use crate::memory_info::MemoryInfo;
use crate::run::{self, RunOptions, Target};
use crate::session::Session;
use crate::value::Value;

pub struct Binding {
    session: Session,
    inputs: Vec<(String, Value)>,
    targets: Vec<(String, Target)>,
    /// The last run's, one for each target. A run gets the binding as a constant.
    outputs: Mutex<Vec<Value>>,
}

handles!(Binding => OrtIoBinding);

pub fn create(session: &Session) -> Result<Box<Binding>> {
    Ok(Box::new(Binding {
        session: session.clone(),
        inputs: Vec::new(),
        targets: Vec::new(),
        outputs: Mutex::default(),
    }))
}

/// A name that is bound again keeps its place.
fn bind<T>(bound: &mut Vec<(String, T)>, name: &str, item: T) {
    match bound.iter_mut().find(|(known, _)| known == name) {
        Some((_, place)) => *place = item,
        None => bound.push((name.to_owned(), item)),
    }
}

pub fn bind_input(binding: &mut Binding, name: &str, value: &Value) -> Result<()> {
    binding.session.core.input(name).map(|_| bind(&mut binding.inputs, name, value.clone()))
}

fn bind_target(binding: &mut Binding, name: &str, target: Target) -> Result<()> {
    binding.session.core.output_position(name)?;
    bind(&mut binding.targets, name, target);
    lock(&binding.outputs).clear();
    Ok(())
}

pub fn bind_output(binding: &mut Binding, name: &str, value: &Value) -> Result<()> {
    bind_target(binding, name, Target::Into(value.clone()))
}

pub fn bind_output_to_device(binding: &mut Binding, name: &str, info: &MemoryInfo) -> Result<()> {
    bind_target(binding, name, info.usable()?.gpu().map_or(Target::Host, Target::Gpu))
}

pub fn clear_inputs(binding: &mut Binding) {
    binding.inputs.clear();
}

pub fn clear_outputs(binding: &mut Binding) {
    binding.targets.clear();
    lock(&binding.outputs).clear();
}

/// A run waits for every stream before it reads the caller's memory, and returns once its outputs are written.
pub fn synchronize(_: &Binding) -> Result<()> {
    Ok(())
}

pub fn run(session: &Session, options: Option<&RunOptions>, binding: &Binding) -> Result<()> {
    if !Arc::ptr_eq(&session.core, &binding.session.core) {
        return Err(Error::invalid("the binding belongs to another session"));
    }
    let outputs =
        run::compute(&session.core, options.map(|options| &*options.core), &binding.inputs, &binding.targets)?;
    *lock(&binding.outputs) = outputs;
    Ok(())
}

/// Gives the number of outputs. Their names go end to end in `names`, and the length of each in `lengths`.
pub fn output_names(
    binding: &Binding,
    allocator: Allocator,
    names: Out<*mut c_char>,
    lengths: Out<*mut usize>,
) -> Result<usize> {
    let all: Vec<_> = binding.targets.iter().map(|(name, _)| name.as_str()).collect();
    let joined = allocator.copy(all.concat().as_bytes())?;
    let sizes = allocator.copy(&all.iter().map(|name| name.len()).collect::<Vec<_>>());
    // SAFETY: it was just allocated here, and nobody gets it.
    lengths.set(sizes.inspect_err(|_| unsafe { allocator.free(joined.cast()) })?);
    names.set(joined.cast::<c_char>());
    Ok(all.len())
}

/// Gives the number of outputs, and puts an array of them in `out`.
pub fn output_values(binding: &Binding, allocator: Allocator, out: Out<*mut *mut OrtValue>) -> Result<usize> {
    let last = lock(&binding.outputs);
    let value = |(index, (name, target)): (usize, &(String, Target))| match (last.get(index), target) {
        (Some(value), _) | (None, Target::Into(value)) => Ok(value.clone()),
        _ => Err(Error::invalid(format!("output {name:?} has no value until the binding has been run"))),
    };
    let values = binding.targets.iter().enumerate().map(value).collect::<Result<Vec<_>>>()?;
    let (count, array) = (values.len(), allocator.copy(&vec![ptr::null_mut::<OrtValue>(); values.len()])?);
    for (index, value) in values.into_iter().enumerate() {
        // SAFETY: the array has a place for each value.
        unsafe { array.add(index).write(Box::new(value).into_c()) };
    }
    out.set(array);
    Ok(count)
}
