//! `OrtSession`: making one, and what it declares.

use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::sync::Arc;

use frit::{Device, Port};
use frit_ort_core::{Code, Error, Loaded, Result, Source};
use ort_sys::OrtMemoryInfo;

use crate::allocator::Allocator;
use crate::env::Env;
use crate::ffi::{Array, Buffer, IntoC, handles};
use crate::memory_info::{self, MemoryInfo};
use crate::options::SessionOptions;
use crate::type_info::TypeInfo;

/// Bindings and runs on other threads hold clones.
#[derive(Clone)]
pub struct Session {
    pub core: Arc<frit_ort_core::Session>,
    /// Where it reads and writes tensors without a copy.
    memory: MemoryInfo,
}

/// In ONNX Runtime, it lets sessions share their prepacked weights. Frit's sessions each have their own.
#[derive(Default)]
pub struct PrepackedWeights;

handles!(Session => OrtSession, PrepackedWeights => OrtPrepackedWeightsContainer);

/// A copy, since callers free a model's bytes once it is loaded.
pub fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    let failure = |_| Error::new(Code::OutOfMemory, format!("there is no memory to copy {} bytes", bytes.len()));
    copy.try_reserve_exact(bytes.len()).map_err(failure)?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

fn new(env: &Env, source: Source<'_>, options: Option<&SessionOptions>) -> Result<Box<Session>> {
    let SessionOptions { mut core, providers, shares_threads, log_sink, log_level, .. } =
        options.cloned().unwrap_or_default();
    if shares_threads {
        core.intra_op_threads = env.threads;
    }
    let mut warn = |message: String| env.log.warn(&message, log_sink, log_level);
    let session = Loaded::new(source, &core)?.compile_on_first(&providers, &core, |_| Ok(()), &mut warn)?;
    let memory = match session.program().device() {
        Device::Cuda(number) => MemoryInfo::cuda(number),
        _ => memory_info::CPU.clone(),
    };
    Ok(Box::new(Session { core: Arc::new(session), memory }))
}

pub fn open(env: &Env, path: PathBuf, options: Option<&SessionOptions>) -> Result<Box<Session>> {
    new(env, Source::Path(&path), options)
}

pub fn read(env: &Env, model: Array<c_void>, length: usize, options: Option<&SessionOptions>) -> Result<Box<Session>> {
    // SAFETY: this is the model's length in bytes.
    new(env, Source::Bytes(Arc::new(copy_of(unsafe { model.bytes().slice(length) }?)?)), options)
}

const UNSHARED: &str =
    "Frit ignores containers of prepacked weights: to share weights, share the session among threads";

pub fn open_sharing(
    env: &Env,
    path: PathBuf,
    options: Option<&SessionOptions>,
    _: &PrepackedWeights,
) -> Result<Box<Session>> {
    env.log.warn(UNSHARED, None, None);
    open(env, path, options)
}

pub fn read_sharing(
    env: &Env,
    model: Array<c_void>,
    length: usize,
    options: Option<&SessionOptions>,
    _: &PrepackedWeights,
) -> Result<Box<Session>> {
    env.log.warn(UNSHARED, None, None);
    read(env, model, length, options)
}

/// One of a session's lists of ports.
pub trait Ports {
    const ROLE: &str;

    fn of(session: &Session) -> &[Port];

    fn at(session: &Session, index: usize) -> Result<&Port> {
        let ports = Self::of(session);
        ports
            .get(index)
            .ok_or_else(|| Error::invalid(format!("there is no {} {index} among {}", Self::ROLE, ports.len())))
    }

    fn count(session: &Session) -> Result<usize> {
        Ok(Self::of(session).len())
    }

    fn name(session: &Session, index: usize, allocator: Allocator) -> Result<*mut c_char> {
        allocator.text(Self::at(session, index)?.name())
    }

    fn memory(session: &Session, out: Buffer<*const OrtMemoryInfo>, room: usize) -> Result<()> {
        // SAFETY: this is the buffer's room.
        unsafe { out.fill(room, &vec![(&session.memory).into_c(); Self::of(session).len()]) }
    }

    fn info(session: &Session, index: usize) -> Result<Box<TypeInfo>> {
        Ok(Box::new(TypeInfo::of_port(Self::at(session, index)?)))
    }
}

pub struct Inputs;
pub struct Outputs;
pub struct Initializers;

impl Ports for Inputs {
    const ROLE: &str = "input";

    fn of(session: &Session) -> &[Port] {
        session.core.program().model().inputs()
    }
}

impl Ports for Outputs {
    const ROLE: &str = "output";

    fn of(session: &Session) -> &[Port] {
        session.core.outputs()
    }
}

impl Ports for Initializers {
    const ROLE: &str = "overridable initializer";

    fn of(session: &Session) -> &[Port] {
        session.core.program().model().overridable_inputs()
    }
}

/// The profile's path, which is empty if there is none.
pub fn end_profiling(session: &Session, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&session.core.end_profiling()?.unwrap_or_default().to_string_lossy())
}

pub fn profiling_start(session: &Session) -> Result<u64> {
    Ok(session.core.profiling_start())
}
