//! Matmuls from cuBLASLt, which is loaded only where it is installed and a step wants it.
//!
//! The library thinks in columns, so it is asked for the transposed result: the right factor, times the left.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use frit_gpu::library::{GemmSizes, LibraryGemm, Matrix};
use frit_ir::{DType, Result, ensure, error};
use libloading::Library;

use crate::context::Context;
use crate::libraries;

/// A matmul forgets its plans when it has this many. Making one takes some tens of microseconds.
const MOST_PLANS: usize = 1024;

type Status = c_int;
type Object = *mut c_void;
type Destroy = unsafe extern "C" fn(Object) -> Status;
type SetAttribute = unsafe extern "C" fn(Object, c_int, *const c_void, usize) -> Status;

/// The numbers of cublasLt.h.
mod code {
    pub const NOT_SUPPORTED: i32 = 15;
    pub const COMPUTE_32F: i32 = 68;
    pub const COMPUTE_32F_FAST_TF32: i32 = 77;
    pub const DESC_TRANSA: i32 = 3;
    pub const DESC_TRANSB: i32 = 4;
    pub const DESC_EPILOGUE: i32 = 7;
    pub const DESC_BIAS_POINTER: i32 = 8;
    pub const EPILOGUE_BIAS: u32 = 4;
    pub const LAYOUT_BATCH_COUNT: i32 = 5;
    pub const LAYOUT_BATCH_OFFSET: i32 = 6;
    pub const PREF_MAX_WORKSPACE_BYTES: i32 = 1;
    pub const PREF_REDUCTION_SCHEME_MASK: i32 = 3;
    pub const PREF_MIN_ALIGNMENTS: [i32; 4] = [5, 6, 7, 8];
    pub const REDUCTION_IN_COMPUTE_TYPE: u32 = 2;
}

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Suggestion {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    status: Status,
    waves: f32,
    reserved: [c_int; 4],
}

macro_rules! functions {
    ($($field:ident = $name:literal: $type:ty;)*) => {
        struct Functions { $($field: $type,)* }

        impl Functions {
            /// # Safety
            /// `library` must be cuBLASLt, and outlive the result.
            unsafe fn of(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the functions' types in cublasLt.h.
                unsafe { Ok(Self { $($field: *library.get($name.as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    create = "cublasLtCreate": unsafe extern "C" fn(*mut Object) -> Status;
    destroy = "cublasLtDestroy": Destroy;
    create_operation = "cublasLtMatmulDescCreate": unsafe extern "C" fn(*mut Object, c_int, c_int) -> Status;
    set_operation = "cublasLtMatmulDescSetAttribute": SetAttribute;
    destroy_operation = "cublasLtMatmulDescDestroy": Destroy;
    create_layout = "cublasLtMatrixLayoutCreate": unsafe extern "C" fn(*mut Object, c_int, u64, u64, i64) -> Status;
    set_layout = "cublasLtMatrixLayoutSetAttribute": SetAttribute;
    destroy_layout = "cublasLtMatrixLayoutDestroy": Destroy;
    create_preference = "cublasLtMatmulPreferenceCreate": unsafe extern "C" fn(*mut Object) -> Status;
    set_preference = "cublasLtMatmulPreferenceSetAttribute": SetAttribute;
    destroy_preference = "cublasLtMatmulPreferenceDestroy": Destroy;
    suggest = "cublasLtMatmulAlgoGetHeuristic": unsafe extern "C" fn(
        Object, Object, Object, Object, Object, Object, Object, c_int, *mut Suggestion, *mut c_int,
    ) -> Status;
    multiply = "cublasLtMatmul": unsafe extern "C" fn(
        Object, Object, *const f32, CUdeviceptr, Object, CUdeviceptr, Object, *const f32, CUdeviceptr, Object,
        CUdeviceptr, Object, *const [u64; 8], CUdeviceptr, usize, CUstream,
    ) -> Status;
}

fn check(status: Status, action: &str) -> Result<()> {
    ensure!(status != code::NOT_SUPPORTED, Unsupported, "cuBLASLt has no way to {action}");
    ensure!(status == 0, Unsupported, "cuBLASLt could not {action} (status {status})");
    Ok(())
}

/// One of the library's objects. It must be dropped before the library is.
struct Owned {
    object: Object,
    destroy: Destroy,
}

// SAFETY: the library's objects belong to no thread. Its handle is thread-safe, and a lock guards the others.
unsafe impl Send for Owned {}
// SAFETY: its handle is thread-safe, and a lock guards the other objects.
unsafe impl Sync for Owned {}

impl Owned {
    fn new(create: impl FnOnce(*mut Object) -> Status, destroy: Destroy) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(create(&mut object), "set itself up").map(|()| Self { object, destroy })
    }

    /// # Safety
    /// `setter` must be that of the object's kind, and `T` the attribute's type.
    unsafe fn set<T>(&self, setter: SetAttribute, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the attribute has the value's type, and the value is copied.
        check(unsafe { setter(self.object, attribute, ptr::from_ref(&value).cast(), size_of::<T>()) }, "take a setting")
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is owned, and the library is still loaded.
        unsafe { (self.destroy)(self.object) };
    }
}

/// The library, set up for one device. Its fields are dropped in this order.
pub struct Blas {
    handle: Owned,
    functions: Functions,
    /// It is never unloaded, as recordings may hold its kernels.
    _library: std::mem::ManuallyDrop<Library>,
    _context: Arc<Context>,
}

impl Blas {
    /// Where a version that a driver for CUDA `newest_major` can run is installed. It is not loaded, which takes long.
    ///
    /// `FRIT_CUBLASLT` may name the library or its folder, or be `off`.
    pub fn locate(newest_major: i32) -> Result<Option<PathBuf>> {
        let chosen = libraries::chosen("FRIT_CUBLASLT");
        if chosen.as_deref() == Some(Path::new("off")) {
            return Ok(None);
        }
        let name =
            |major| if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") };
        let names: Vec<_> = (12..=newest_major.min(13)).rev().map(name).collect();
        let folders = || [libraries::system_folders(), libraries::usual_folders()].concat();
        let paths = libraries::paths(chosen.as_deref(), &names.iter().map(String::as_str).collect::<Vec<_>>(), folders);
        match (paths.into_iter().find(|path| path.is_file()), chosen) {
            (None, Some(chosen)) => {
                Err(error!(Device, "FRIT_CUBLASLT ({}) is neither `off` nor a cuBLASLt library", chosen.display()))
            }
            (found, _) => Ok(found),
        }
    }

    pub fn open(path: &Path, context: &Arc<Context>) -> Result<Self> {
        let unusable = |cause| error!(Unsupported, "{} is no usable cuBLASLt: {cause}", path.display());
        // SAFETY: loading runs the initializers of NVIDIA's library, which then stays loaded.
        let library = std::mem::ManuallyDrop::new(unsafe { Library::new(path.as_os_str()) }.map_err(unusable)?);
        // SAFETY: the library is cuBLASLt, whose functions have the declared types.
        let functions = unsafe { Functions::of(&library) }.map_err(unusable)?;
        let _current = context.enter()?;
        // SAFETY: it writes one handle, for the current context.
        let handle = Owned::new(|handle| unsafe { (functions.create)(handle) }, functions.destroy)?;
        Ok(Self { handle, functions, _library: library, _context: Arc::clone(context) })
    }
}

/// A matmul at given sizes, with the algorithm for it.
struct Plan {
    operation: Owned,
    /// Those of the library's A, B, C and D.
    layouts: [Owned; 4],
    algorithm: [u64; 8],
}

/// One kind of matmul, at any sizes.
pub struct Gemm {
    plans: Mutex<HashMap<GemmSizes, Plan>>,
    kind: LibraryGemm,
    /// A library that would not load only fails the launches, which lets timing pass them over.
    blas: Result<Arc<Blas>>,
}

fn type_code(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => 2,
        DType::BF16 => 14,
        _ => 0,
    }
}

impl Gemm {
    pub fn new(kind: LibraryGemm, blas: Result<Arc<Blas>>) -> Self {
        Self { plans: Mutex::default(), kind, blas }
    }

    /// # Safety
    /// The context must be current, and the matrices must lie inside the buffers at these addresses.
    pub unsafe fn enqueue(&self, buffers: &[CUdeviceptr], parameters: &[u32], stream: CUstream) -> Result<()> {
        let (blas, kind) = (self.blas.as_ref().map_err(Clone::clone)?, &self.kind);
        let (&[left, right, result, workspace, residual, bias], Some(sizes)) = (buffers, GemmSizes::of(parameters))
        else {
            return Err(error!(Internal, "a product's arguments do not fit it"));
        };
        let start = |buffer: CUdeviceptr, offset: u32, dtype: DType| buffer + u64::from(offset) * dtype.size() as u64;
        let bias = start(bias, sizes.bias_offset, kind.result);
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if !plans.contains_key(&sizes) {
            if plans.len() == MOST_PLANS {
                plans.clear();
            }
            plans.insert(sizes, self.plan(blas, &sizes, bias)?);
        }
        let Plan { operation, layouts: [a, b, c, d], algorithm } = &plans[&sizes];
        // SAFETY: the operands are live device memory of the planned sizes, and the library copies its other arguments at once.
        let status = unsafe {
            if kind.has_bias {
                operation.set(blas.functions.set_operation, code::DESC_BIAS_POINTER, bias)?;
            }
            (blas.functions.multiply)(
                blas.handle.object,
                operation.object,
                &1.0,
                start(right, sizes.right.offset, kind.factors),
                a.object,
                start(left, sizes.left.offset, kind.factors),
                b.object,
                &f32::from(kind.has_residual),
                start(residual, sizes.residual.offset, kind.result),
                c.object,
                start(result, sizes.result.offset, kind.result),
                d.object,
                algorithm,
                workspace,
                LibraryGemm::WORKSPACE_BYTES,
                stream,
            )
        };
        check(status, "multiply these matrices")
    }

    fn plan(&self, blas: &Blas, sizes: &GemmSizes, bias: CUdeviceptr) -> Result<Plan> {
        let (f, kind, &GemmSizes { batch, rows, columns, depth, .. }) = (&blas.functions, &self.kind, sizes);
        let layout = |matrix: Matrix, dtype: DType, (lines, length): (u32, u32), is_transposed: bool| {
            let (along, across) = if is_transposed { (lines, length) } else { (length, lines) };
            // SAFETY: it writes one handle, and these are the attributes' types.
            unsafe {
                let (code, pitch) = (type_code(dtype), matrix.pitch.into());
                let create = |layout| (f.create_layout)(layout, code, along.into(), across.into(), pitch);
                let layout = Owned::new(create, f.destroy_layout)?;
                layout.set(f.set_layout, code::LAYOUT_BATCH_COUNT, batch as i32)?;
                layout.set(f.set_layout, code::LAYOUT_BATCH_OFFSET, i64::from(matrix.batch_stride)).map(|()| layout)
            }
        };
        let layouts = [
            layout(sizes.right, kind.factors, (depth, columns), kind.is_right_transposed)?,
            layout(sizes.left, kind.factors, (rows, depth), kind.is_left_transposed)?,
            layout(sizes.residual, kind.result, (rows, columns), false)?,
            layout(sizes.result, kind.result, (rows, columns), false)?,
        ];
        let compute = if kind.rounds_to_tf32 { code::COMPUTE_32F_FAST_TF32 } else { code::COMPUTE_32F };
        let (mut suggestions, mut count) = (vec![Suggestion::default(); kind.rank + 1], 0);
        // SAFETY: each creation writes one handle, these are the attributes' types, and the list has the room it claims.
        unsafe {
            let create = |operation| (f.create_operation)(operation, compute, type_code(DType::F32));
            let operation = Owned::new(create, f.destroy_operation)?;
            operation.set(f.set_operation, code::DESC_TRANSA, i32::from(kind.is_right_transposed))?;
            operation.set(f.set_operation, code::DESC_TRANSB, i32::from(kind.is_left_transposed))?;
            if kind.has_bias {
                operation.set(f.set_operation, code::DESC_EPILOGUE, code::EPILOGUE_BIAS)?;
                operation.set(f.set_operation, code::DESC_BIAS_POINTER, bias)?;
            }
            let wishes = Owned::new(|wishes| (f.create_preference)(wishes), f.destroy_preference)?;
            wishes.set(f.set_preference, code::PREF_MAX_WORKSPACE_BYTES, LibraryGemm::WORKSPACE_BYTES as u64)?;
            // The other ways to add the parts of a split depth round them to the result's type.
            wishes.set(f.set_preference, code::PREF_REDUCTION_SCHEME_MASK, code::REDUCTION_IN_COMPUTE_TYPE)?;
            for attribute in code::PREF_MIN_ALIGNMENTS {
                wishes.set(f.set_preference, attribute, LibraryGemm::ALIGNMENT as u32)?;
            }
            let ([a, b, c, d], room) = (layouts.each_ref().map(|layout| layout.object), suggestions.len() as c_int);
            let (handle, list) = (blas.handle.object, suggestions.as_mut_ptr());
            let status = (f.suggest)(handle, operation.object, a, b, c, d, wishes.object, room, list, &mut count);
            check(status, "multiply these matrices")?;
            let last = suggestions.iter().take(count as usize).rfind(|suggestion| suggestion.status == 0);
            let last = last.ok_or_else(|| error!(Unsupported, "cuBLASLt has no way to multiply these matrices"))?;
            Ok(Plan { operation, layouts, algorithm: last.algorithm })
        }
    }
}
