//! Running a session, and `OrtRunOptions`.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;
use std::sync::{Arc, Mutex};

use frit::Device;
use frit_ort_core::{Code, Error, Result};
use ort_sys::{OrtValue, RunAsyncCallbackFn};

use crate::env::Context;
use crate::ffi::{Array, Buffer, IntoC, c_string, from_c, handles, lock, null, within};
use crate::session::Session;
use crate::tensor::Numbers;
use crate::value::{Contents, Value};
use crate::{gpu, slot, status};

/// Where the caller wants an output.
#[derive(Clone)]
pub enum Target {
    /// In new memory on the host.
    Host,
    /// In new memory on the CUDA device with this number.
    Gpu(usize),
    /// In this tensor.
    Into(Value),
}

impl Target {
    fn gpu(&self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Gpu(number) => Some(*number),
            Self::Into(value) => value.numbers().ok()?.info().gpu(),
        }
    }

    fn receive(&self, value: &Value) -> Result<Value> {
        match (self, value.numbers().ok().and_then(|numbers| numbers.info().gpu())) {
            (Self::Into(place), _) => place.assign(value).map(|()| place.clone()),
            (Self::Host, None) | (Self::Gpu(_), Some(_)) => Ok(value.clone()),
            (Self::Host, Some(_)) => Value::of_tensor(value.to_tensor()?),
            (&Self::Gpu(number), None) => on_gpu(gpu::upload(value.numbers()?.view()?, number)?, number),
        }
    }
}

fn on_gpu(tensor: frit::gpu::DeviceTensor, number: usize) -> Result<Value> {
    Ok(Value::new(Contents::Numbers(Numbers::on_gpu(tensor, number)?)))
}

/// Runs once, and gives a value for each target.
pub fn compute(
    session: &frit_ort_core::Session,
    options: Option<&frit_ort_core::RunOptions>,
    inputs: &[(impl AsRef<str>, Value)],
    targets: &[(impl AsRef<str>, Target)],
) -> Result<Vec<Value>> {
    if targets.is_empty() {
        return Err(Error::invalid("no output is asked for"));
    }
    let positions =
        targets.iter().map(|(name, _)| session.output_position(name.as_ref())).collect::<Result<Vec<_>>>()?;
    let numbers: Option<Vec<_>> =
        inputs.iter().map(|(name, value)| Some((name.as_ref(), value.numbers().ok()?))).collect();
    let input_gpus = || inputs.iter().filter_map(|(_, value)| value.numbers().ok()?.info().gpu());
    let gpus: Vec<_> = input_gpus().chain(targets.iter().filter_map(|(_, target)| target.gpu())).collect();
    gpus.iter().try_for_each(|&number| gpu::check_session(session, number))?;

    let mut outputs: Vec<Output> = match (numbers, session.program().device()) {
        (Some(numbers), Device::Cuda(number)) if !gpus.is_empty() && session.gives_only_numbers() => {
            gpu::run(session, number, &numbers, options)?
                .into_iter()
                .map(|tensor| Output::Gpu(tensor, number))
                .collect()
        }
        (Some(numbers), _) if input_gpus().next().is_none() => {
            let views = numbers.iter().map(|(name, numbers)| Ok((*name, numbers.view()?))).collect::<Result<_>>()?;
            session.run_in_place(views, options)?.into_vec().into_iter().map(Output::Host).collect()
        }
        _ => {
            let named = |name: &str, error| within(error, format_args!("input {name:?}"));
            let copies = inputs.iter().map(|(name, value)| {
                value.to_data().map(|data| (name.as_ref(), data)).map_err(|error| named(name.as_ref(), error))
            });
            session.run(copies.collect::<Result<_>>()?, options)?.into_vec().into_iter().map(Output::Host).collect()
        }
    };
    let deliver = |((name, target), position): (&(_, Target), usize)| {
        let value = outputs[position].value().and_then(|value| target.receive(&value));
        value.map_err(|error| within(error, format_args!("output {:?}", AsRef::<str>::as_ref(name))))
    };
    targets.iter().zip(positions).map(deliver).collect()
}

/// An output becomes a value only if it is asked for, and only once.
enum Output {
    Host(frit::Data),
    Gpu(frit::gpu::DeviceTensor, usize),
    Value(Value),
}

impl Output {
    fn value(&mut self) -> Result<Value> {
        let value = match std::mem::replace(self, Self::Host(frit::Data::Absent)) {
            Self::Host(data) => Value::of_data(data)?,
            Self::Gpu(tensor, number) => on_gpu(tensor, number)?,
            Self::Value(value) => value,
        };
        *self = Self::Value(value.clone());
        Ok(value)
    }
}

/// The arguments of `Run`.
struct Request {
    inputs: Vec<(String, Value)>,
    targets: Vec<(String, Target)>,
    /// The caller's array of outputs. A null in it asks for a new value.
    outputs: *mut *mut OrtValue,
}

// SAFETY: the interface has the caller of `RunAsync` leave the array alone until the callback.
unsafe impl Send for Request {}

impl Request {
    /// # Safety
    /// Each count must be the length of its two arrays.
    unsafe fn new(
        (input_names, values, input_count): (Array<*const c_char>, Array<*const OrtValue>, usize),
        (output_names, outputs, output_count): (Array<*const c_char>, Buffer<*mut OrtValue>, usize),
    ) -> Result<Self> {
        // SAFETY: passed on. Names are copied, and values are shared.
        unsafe {
            let names = |names: Array<_>, count, what| {
                names.each::<&str>(count, what).map(|names| names.into_iter().map(str::to_owned))
            };
            let values = values.each::<&Value>(input_count, "input")?.into_iter().cloned();
            let inputs = names(input_names, input_count, "input name")?.zip(values).collect();
            let target =
                |&raw: &*mut OrtValue| raw.cast::<Value>().as_ref().map_or(Target::Host, |v| Target::Into(v.clone()));
            let targets: Vec<_> = outputs.contents().slice(output_count)?.iter().map(target).collect();
            let targets = names(output_names, output_count, "output name")?.zip(targets).collect();
            Ok(Self { inputs, targets, outputs: outputs.as_ptr() })
        }
    }

    fn run(&self, session: &Session, options: Option<&frit_ort_core::RunOptions>) -> Result<()> {
        for (index, value) in compute(&session.core, options, &self.inputs, &self.targets)?.into_iter().enumerate() {
            if let Target::Host = self.targets[index].1 {
                // SAFETY: the array has a place for each target.
                unsafe { self.outputs.add(index).write(Box::new(value).into_c()) };
            }
        }
        Ok(())
    }
}

#[expect(clippy::too_many_arguments, reason = "they are the interface's")]
pub fn run(
    session: &Session,
    options: Option<&RunOptions>,
    input_names: Array<*const c_char>,
    inputs: Array<*const OrtValue>,
    input_count: usize,
    output_names: Array<*const c_char>,
    output_count: usize,
    outputs: Buffer<*mut OrtValue>,
) -> Result<()> {
    // SAFETY: these are the arrays' lengths.
    let request = unsafe { Request::new((input_names, inputs, input_count), (output_names, outputs, output_count)) }?;
    request.run(session, options.map(|options| &*options.core))
}

pub struct Callback(RunAsyncCallbackFn);

from_c! {
    impl[] RunAsyncCallbackFn => Callback, |raw| raw.map(|_| Callback(raw)).ok_or_else(null);
}

#[expect(clippy::too_many_arguments, reason = "they are the interface's")]
pub fn run_async(
    session: &Session,
    options: Option<&RunOptions>,
    input_names: Array<*const c_char>,
    inputs: Array<*const OrtValue>,
    input_count: usize,
    output_names: Array<*const c_char>,
    output_count: usize,
    outputs: Buffer<*mut OrtValue>,
    callback: Callback,
    context: Context,
) -> Result<()> {
    // SAFETY: these are the arrays' lengths.
    let request = unsafe { Request::new((input_names, inputs, input_count), (output_names, outputs, output_count)) }?;
    let (session, options) = (session.clone(), options.map(|options| Arc::clone(&options.core)));
    let work = move || {
        let (request, context) = (request, context);
        let outputs = request.outputs;
        // The caller may free everything in the callback, so nothing is held by then.
        let outcome = slot::guarded(move || {
            let (request, session) = (request, session);
            request.run(&session, options.as_deref())
        });
        let count = if outcome.is_ok() { output_count } else { 0 };
        if let Callback(Some(callback)) = callback {
            // SAFETY: the caller gave this function for this purpose.
            unsafe { callback(context.0, outputs, count, status::of(outcome)) };
        }
    };
    let thread = std::thread::Builder::new().name("frit-run".to_owned()).spawn(work);
    thread.map(drop).map_err(|cause| Error::new(Code::Fail, format!("cannot start a thread for the run: {cause}")))
}

/// Only `core` has an effect, and only that may be changed while a run uses it. Callers read the rest back.
pub struct RunOptions {
    pub core: Arc<frit_ort_core::RunOptions>,
    log_level: c_int,
    log_verbosity: c_int,
    tag: CString,
    /// The entries' values that the caller has pointers to.
    lent: Mutex<BTreeSet<CString>>,
}

handles!(RunOptions => OrtRunOptions);

impl Default for RunOptions {
    fn default() -> Self {
        Self { core: Arc::default(), log_level: -1, log_verbosity: 0, tag: CString::default(), lent: Mutex::default() }
    }
}

pub fn set_terminate<const IS_SET: bool>(options: &RunOptions) -> Result<()> {
    options.core.set_terminate(IS_SET);
    Ok(())
}

pub fn add_entry(options: &RunOptions, key: &str, value: &str) -> Result<()> {
    options.core.set_entry(key, value);
    Ok(())
}

/// Null if there is no such entry.
pub fn entry(options: &RunOptions, key: &str) -> *const c_char {
    let Ok(value) = options.core.entry(key).map(|value| c_string(&value)) else { return ptr::null() };
    let mut lent = lock(&options.lent);
    lent.insert(value.clone());
    lent.get(&value).map_or(ptr::null(), |kept| kept.as_ptr())
}

pub fn set_log_level(options: &mut RunOptions, level: c_int) -> Result<()> {
    options.log_level = level;
    Ok(())
}

pub fn log_level(options: &RunOptions) -> Result<c_int> {
    Ok(options.log_level)
}

pub fn set_log_verbosity(options: &mut RunOptions, verbosity: c_int) -> Result<()> {
    options.log_verbosity = verbosity;
    Ok(())
}

pub fn log_verbosity(options: &RunOptions) -> Result<c_int> {
    Ok(options.log_verbosity)
}

pub fn set_tag(options: &mut RunOptions, tag: &CStr) -> Result<()> {
    options.tag = tag.to_owned();
    Ok(())
}

pub fn tag(options: &RunOptions) -> Result<&CStr> {
    Ok(&options.tag)
}
