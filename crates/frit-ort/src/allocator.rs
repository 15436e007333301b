//! `OrtAllocator`: Frit's own, and the caller's, from which names and tensors are allocated.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{LazyLock, Mutex};

use frit::gpu::DeviceTensor;
use frit_ort_core::{Code, Error, Result};
use ort_sys::{OrtAllocator, OrtMemoryInfo};

use crate::env::Env;
use crate::ffi::{Array, Buffer, from_c, handles, lock, null};
use crate::memory_info::{self, MemoryInfo};
use crate::session::Session;
use crate::{gpu, slot};

/// As ONNX Runtime's, and enough for any vector.
const ALIGNMENT: usize = 64;

/// Anyone's allocator. It may be from older headers and so have fewer fields, so no reference to it is made.
#[derive(Clone, Copy)]
pub struct Allocator(NonNull<OrtAllocator>);

from_c! {
    impl[] *mut OrtAllocator => Allocator, |raw| NonNull::new(raw).map(Allocator).ok_or_else(null);
    impl[] *const OrtAllocator => Allocator, |raw| NonNull::new(raw.cast_mut()).map(Allocator).ok_or_else(null);
}

impl Allocator {
    /// Null for no bytes.
    pub fn allocate(self, bytes: usize) -> Result<*mut c_void> {
        if bytes == 0 {
            return Ok(ptr::null_mut());
        }
        // SAFETY: the interface has an allocator outlive its uses, and every version of it has this field.
        let memory = unsafe { (*self.0.as_ptr()).Alloc.map(|allocate| allocate(self.0.as_ptr(), bytes)) };
        let failure = || Error::new(Code::OutOfMemory, format!("the allocator could not give {bytes} bytes"));
        memory.filter(|memory| !memory.is_null()).ok_or_else(failure)
    }

    /// # Safety
    /// `memory` must be null, or have come from this allocator and not be used again.
    pub unsafe fn free(self, memory: *mut c_void) {
        // SAFETY: as in `allocate`, and the caller vouches for the memory.
        unsafe {
            if let Some(free) = (*self.0.as_ptr()).Free.filter(|_| !memory.is_null()) {
                free(self.0.as_ptr(), memory);
            }
        }
    }

    pub fn info<'a>(self) -> Result<&'a MemoryInfo> {
        // SAFETY: as in `allocate`. Only this library makes an `OrtMemoryInfo`, and an allocator keeps its own alive.
        let info =
            unsafe { (*self.0.as_ptr()).Info.and_then(|info| info(self.0.as_ptr()).cast::<MemoryInfo>().as_ref()) };
        info.ok_or_else(|| Error::invalid("the allocator does not say where its memory is"))
    }

    /// A copy of `values`, for the caller to free.
    pub fn copy<T: Copy>(self, values: &[T]) -> Result<*mut T> {
        if self.info().is_ok_and(|info| !info.is_on_host()) {
            return Err(Error::invalid("an allocator of the host's memory is needed"));
        }
        let memory = self.allocate(size_of_val(values))?.cast::<T>();
        if !values.is_empty() {
            // SAFETY: the memory is new and of this size, and an allocator aligns it for any type.
            unsafe { memory.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        }
        Ok(memory)
    }

    /// A copy of `text` that ends in a zero, for the caller to free.
    pub fn text(self, text: &str) -> Result<*mut c_char> {
        self.copy(&[text.as_bytes(), &[0]].concat()).map(<*mut u8>::cast)
    }

    /// An array of copies of `texts`. The caller frees it and each of them.
    pub fn texts<'a>(self, texts: impl IntoIterator<Item = &'a str>) -> Result<*mut *mut c_char> {
        let mut copies = Vec::new();
        let array = texts.into_iter().try_for_each(|text| self.text(text).map(|copy| copies.push(copy)));
        // SAFETY: they were just allocated here, and nobody gets them.
        let undo = |_: &Error| copies.iter().for_each(|copy| unsafe { self.free(copy.cast()) });
        array.and_then(|()| self.copy(&copies)).inspect_err(undo)
    }
}

/// One of Frit's allocators. Callers see its first field.
#[repr(C)]
pub struct Own {
    functions: OrtAllocator,
    info: MemoryInfo,
    /// What it has given out on a GPU, by address.
    on_gpu: Mutex<HashMap<usize, DeviceTensor>>,
}

handles!(Own => OrtAllocator);

static DEFAULT: LazyLock<Own> = LazyLock::new(|| Own::new(memory_info::CPU.clone()));

impl Own {
    fn new(info: MemoryInfo) -> Self {
        let functions = OrtAllocator {
            version: ort_sys::ORT_API_VERSION,
            Alloc: Some(Self::allocate),
            Free: Some(Self::free),
            Info: Some(Self::info),
            Reserve: Some(Self::reserve),
            GetStats: None,
            AllocOnStream: None,
            Shrink: None,
        };
        Self { functions, info, on_gpu: Mutex::default() }
    }

    unsafe extern "system" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
        // SAFETY: passed on.
        unsafe { Self::reserve(this, bytes) }
    }

    unsafe extern "system" fn reserve(this: *const OrtAllocator, bytes: usize) -> *mut c_void {
        // SAFETY: this function is only in the first field of an `Own`, and is called with that.
        let this = unsafe { &*this.cast::<Self>() };
        let Some(number) = this.info.gpu() else { return aligned_alloc(bytes) };
        let allocate = || {
            let (tensor, address) = gpu::allocate(number, bytes)?;
            lock(&this.on_gpu).insert(address.addr(), tensor);
            Ok(address)
        };
        slot::guarded(allocate).unwrap_or_else(slot::Failure::failure)
    }

    unsafe extern "system" fn free(this: *mut OrtAllocator, memory: *mut c_void) {
        // SAFETY: as in `reserve`.
        let this = unsafe { &*this.cast::<Self>() };
        if this.info.gpu().is_some() {
            let tensor = lock(&this.on_gpu).remove(&memory.addr());
            return slot::guarded(|| gpu::free(tensor, &this.info)).unwrap_or_else(slot::Failure::failure);
        }
        // SAFETY: the memory is null or came from `aligned_alloc`.
        unsafe {
            #[cfg(unix)]
            libc::free(memory);
            #[cfg(windows)]
            libc::aligned_free(memory);
        }
    }

    unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
        // SAFETY: as in `reserve`.
        unsafe { (&raw const (*this.cast::<Self>()).info).cast() }
    }
}

/// Null if there is no memory.
#[cfg(unix)]
fn aligned_alloc(bytes: usize) -> *mut c_void {
    let mut memory = ptr::null_mut();
    // SAFETY: the alignment is a power of two and a multiple of a pointer's size.
    if unsafe { libc::posix_memalign(&mut memory, ALIGNMENT, bytes) } == 0 { memory } else { ptr::null_mut() }
}

/// Null if there is no memory.
#[cfg(windows)]
fn aligned_alloc(bytes: usize) -> *mut c_void {
    // SAFETY: the alignment is a power of two.
    unsafe { libc::aligned_malloc(bytes, ALIGNMENT) }
}

pub fn default() -> Result<*mut OrtAllocator> {
    Ok(default_allocator().0.as_ptr())
}

pub fn default_allocator() -> Allocator {
    Allocator(NonNull::from(&*DEFAULT).cast())
}

pub fn create(session: &Session, info: &MemoryInfo) -> Result<Box<Own>> {
    info.usable()?.gpu().map_or(Ok(()), |number| gpu::check_session(&session.core, number))?;
    Ok(Box::new(Own::new(info.clone())))
}

/// The default allocator lives on, as some callers release every allocator that they get.
pub fn release(allocator: Buffer<OrtAllocator>) {
    let allocator = allocator.as_ptr().cast::<Own>();
    if !allocator.is_null() && !ptr::eq(allocator, &*DEFAULT) {
        // SAFETY: the interface has the caller give up only what `create` made.
        drop(unsafe { Box::from_raw(allocator) });
    }
}

pub fn allocate(allocator: Allocator, bytes: usize) -> Result<*mut c_void> {
    allocator.allocate(bytes)
}

pub fn free(allocator: Allocator, memory: *mut c_void) -> Result<()> {
    // SAFETY: the interface has the caller give back only what this allocator gave.
    unsafe { allocator.free(memory) };
    Ok(())
}

pub fn info<'a>(allocator: Allocator) -> Result<&'a MemoryInfo> {
    allocator.info()
}

/// How ONNX Runtime's arena is to grow. Frit plans each run's memory, so it has no use for that.
pub struct ArenaConfig;

handles!(ArenaConfig => OrtArenaCfg);

pub fn create_arena_config(_: usize, _: c_int, _: c_int, _: c_int) -> Result<Box<ArenaConfig>> {
    Ok(Box::new(ArenaConfig))
}

pub fn create_arena_config_by_keys(_: Array<*const c_char>, _: Array<usize>, _: usize) -> Result<Box<ArenaConfig>> {
    Ok(Box::new(ArenaConfig))
}

pub fn share_arena(_: &Env, _: &MemoryInfo, _: Option<&ArenaConfig>) -> Result<()> {
    Ok(())
}
