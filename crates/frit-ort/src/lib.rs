//! ONNX Runtime's C interface, on Frit.
//!
//! A program calls `OrtGetApiBase`, and from there gets a table of function pointers. `table` fills that with the
//! functions of the other modules. They are ordinary Rust: `slot` converts their arguments and results, and keeps
//! panics from reaching the caller. What a session does is decided in `frit-ort-core`.
//!
//! "The interface" in a comment is ONNX Runtime's `onnxruntime_c_api.h`, whose rules for pointers callers must follow.

mod allocator;
mod binding;
mod collections;
mod env;
mod ffi;
mod gpu;
mod memory_info;
mod metadata;
mod options;
mod providers;
mod run;
mod session;
mod slot;
mod status;
mod strings;
mod table;
mod tensor;
mod type_info;
mod value;

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::LazyLock;

use ort_sys::{OrtApi, OrtApiBase, OrtSessionOptions, OrtStatusPtr};

/// The version of the interface in [`frit_ort_core::VERSION`].
const API_VERSION: u32 = 32;

/// The entry point.
#[unsafe(no_mangle)]
pub extern "system" fn OrtGetApiBase() -> *const OrtApiBase {
    static BASE: OrtApiBase = OrtApiBase { GetApi: api, GetVersionString: version };
    &BASE
}

extern "system" fn api(version: u32) -> *const OrtApi {
    if (1..=API_VERSION).contains(&version) {
        return table::get();
    }
    env::print(&format!("version {version} of ONNX Runtime's interface is asked for, but Frit has 1 to {API_VERSION}"));
    ptr::null()
}

extern "system" fn version() -> *const c_char {
    static VERSION: LazyLock<CString> = LazyLock::new(|| ffi::c_string(frit_ort_core::VERSION));
    VERSION.as_ptr()
}

/// Adds the CPU's provider. ONNX Runtime exports this beside its table.
///
/// # Safety
/// `options` must be null, or have come from `CreateSessionOptions`.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn OrtSessionOptionsAppendExecutionProvider_CPU(
    options: *mut OrtSessionOptions,
    use_arena: c_int,
) -> OrtStatusPtr {
    // SAFETY: the caller vouches for `options`.
    unsafe { (table::exported().append_cpu)(options, use_arena) }
}

/// Adds the CUDA provider. ONNX Runtime exports this beside its table.
///
/// # Safety
/// `options` must be null, or have come from `CreateSessionOptions`.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn OrtSessionOptionsAppendExecutionProvider_CUDA(
    options: *mut OrtSessionOptions,
    device_id: c_int,
) -> OrtStatusPtr {
    // SAFETY: the caller vouches for `options`.
    unsafe { (table::exported().append_cuda)(options, device_id) }
}
