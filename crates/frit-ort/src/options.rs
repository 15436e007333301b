//! `OrtSessionOptions`.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;

use frit_ort_core::{Error, Provider, Result};
use ort_sys::{OrtValue, os_char};

use crate::env::{Context, LoggingFunction, Sink};
use crate::ffi::{Array, Buffer, Out, handles};
use crate::session::copy_of;
use crate::value::Value;

#[derive(Clone, Default)]
pub struct SessionOptions {
    pub core: frit_ort_core::SessionOptions,
    pub providers: Vec<Provider>,
    /// Whether it takes its number of threads from the environment.
    pub shares_threads: bool,
    pub log_sink: Option<Sink>,
    pub log_level: Option<c_int>,
    /// It has no effect, but callers read it back.
    disables_memory_pattern: bool,
}

handles!(SessionOptions => OrtSessionOptions);

pub fn copy(options: &SessionOptions) -> Result<Box<SessionOptions>> {
    Ok(Box::new(options.clone()))
}

pub fn set_intra_op_threads(options: &mut SessionOptions, threads: usize) -> Result<()> {
    options.core.intra_op_threads = threads;
    Ok(())
}

pub fn share_threads(options: &mut SessionOptions) -> Result<()> {
    options.shares_threads = true;
    Ok(())
}

pub fn set_optimization_level(options: &mut SessionOptions, level: c_int) -> Result<()> {
    if !matches!(level, 0..=3 | 99) {
        return Err(Error::invalid(format!("there is no graph optimization level {level}")));
    }
    options.core.disables_optimization = level == 0;
    Ok(())
}

pub fn set_execution_mode(options: &mut SessionOptions, mode: c_int) -> Result<()> {
    if !matches!(mode, 0 | 1) {
        return Err(Error::invalid(format!("there is no execution mode {mode}")));
    }
    options.core.is_parallel = mode == 1;
    Ok(())
}

pub fn execution_mode(options: &SessionOptions) -> Result<c_int> {
    Ok(options.core.is_parallel.into())
}

pub fn set_deterministic(options: &mut SessionOptions, is_deterministic: bool) -> Result<()> {
    options.core.is_deterministic = is_deterministic;
    Ok(())
}

pub fn set_optimized_model_path(options: &mut SessionOptions, path: PathBuf) -> Result<()> {
    options.core.optimized_model_path = Some(path).filter(|path| !path.as_os_str().is_empty());
    Ok(())
}

pub fn enable_profiling(options: &mut SessionOptions, prefix: PathBuf) -> Result<()> {
    options.core.profile_prefix = Some(prefix);
    Ok(())
}

pub fn disable_profiling(options: &mut SessionOptions) -> Result<()> {
    options.core.profile_prefix = None;
    Ok(())
}

pub fn set_memory_pattern<const IS_ON: bool>(options: &mut SessionOptions) -> Result<()> {
    options.disables_memory_pattern = !IS_ON;
    Ok(())
}

pub fn has_memory_pattern(options: &SessionOptions) -> Result<bool> {
    Ok(!options.disables_memory_pattern)
}

/// Frit plans each run's memory, whatever is asked of ONNX Runtime's arena.
pub fn set_arena(_: &mut SessionOptions) -> Result<()> {
    Ok(())
}

/// For numbers that only tune what Frit does not have: verbose logs, and the threads of the parallel execution mode.
pub fn ignore_number(_: &mut SessionOptions, _: c_int) -> Result<()> {
    Ok(())
}

pub fn set_log_id(_: &mut SessionOptions, _: &CStr) -> Result<()> {
    Ok(())
}

/// A negative level is the environment's.
pub fn set_log_level(options: &mut SessionOptions, level: c_int) -> Result<()> {
    options.log_level = Some(level).filter(|&level| level >= 0);
    Ok(())
}

pub fn set_logger(options: &mut SessionOptions, function: LoggingFunction, context: Context) -> Result<()> {
    options.log_sink = Some((function, context));
    Ok(())
}

pub fn fix_axis(options: &mut SessionOptions, name: &str, length: usize) -> Result<()> {
    options.core.loader.fix_axis(name, length);
    Ok(())
}

pub fn fix_denoted_axis(options: &mut SessionOptions, denotation: &str, length: usize) -> Result<()> {
    options.core.loader.fix_denoted_axis(denotation, length);
    Ok(())
}

pub fn add_initializer(options: &mut SessionOptions, name: &str, value: &Value) -> Result<()> {
    options.core.loader.initializer(name, value.to_tensor()?);
    Ok(())
}

pub fn add_initializers(
    options: &mut SessionOptions,
    names: Array<*const c_char>,
    values: Array<*const OrtValue>,
    count: usize,
) -> Result<()> {
    // SAFETY: this is the arrays' length, and their contents are copied.
    let (names, values) = unsafe { (names.each(count, "name")?, values.each(count, "value")?) };
    names.into_iter().zip(values).try_for_each(|(name, value)| add_initializer(options, name, value))
}

pub fn add_external_files(
    options: &mut SessionOptions,
    names: Array<*const os_char>,
    contents: Array<*mut c_char>,
    lengths: Array<usize>,
    count: usize,
) -> Result<()> {
    // SAFETY: this is the arrays' length, and their contents are copied.
    let (names, contents, lengths) =
        unsafe { (names.each::<PathBuf>(count, "name")?, contents.slice(count)?, lengths.slice(count)?) };
    for ((name, &start), &length) in names.iter().zip(contents).zip(lengths) {
        // SAFETY: this is the file's length.
        let copy = copy_of(unsafe { Array::at(start.cast()).slice(length) }?)?;
        options.core.loader.external_file(&name.to_string_lossy(), copy);
    }
    Ok(())
}

pub fn add_entry(options: &mut SessionOptions, key: &str, value: &str) -> Result<()> {
    options.core.entries.insert(key.to_owned(), value.to_owned());
    Ok(())
}

pub fn has_entry(options: &SessionOptions, key: &str) -> Result<bool> {
    Ok(options.core.entries.contains_key(key))
}

/// `size` has the buffer's room, and gets the bytes that are needed. With no buffer, that is all.
pub fn entry(options: &SessionOptions, key: &str, out: Buffer<c_char>, size: Out<usize>) -> Result<()> {
    let text: Vec<_> = options.core.entry(key)?.bytes().chain([0]).map(|byte| byte as c_char).collect();
    // SAFETY: a caller who gives a buffer has put its room in `size`.
    let outcome = if out.as_ptr().is_null() { Ok(()) } else { unsafe { out.fill(size.get(), &text) } };
    size.set(text.len());
    outcome
}
