//! Makes an entry of the C table from a Rust function.
//!
//! The entry's type comes from `ort-sys`, so a function whose arguments don't fit ONNX Runtime's does not compile.

use std::ffi::{CStr, c_char};
use std::mem;
use std::panic::{self, AssertUnwindSafe};

use frit_ort_core::{Code, Error, Result};
use ort_sys::{OrtDeviceMemoryType, OrtErrorCode, OrtHardwareDeviceType, OrtStatusPtr};

use crate::ffi::{FromC, IntoC, Out, within};
use crate::{env, status};

/// The name of an entry, as a type, since a C function can capture nothing.
pub trait Name {
    const NAME: &str;
}

/// An entry that passes each of its arguments to `F`, and returns its result.
pub trait Call<N, F, Arguments> {
    fn call(function: F) -> Self;
}

/// An entry whose last argument is the place for `F`'s result.
pub trait Get<N, F, Arguments> {
    fn get(function: F) -> Self;
}

/// An entry that only fails.
pub trait Refuse<N> {
    fn refuse() -> Self;
}

/// What a function gives, for an entry that returns `C`.
pub trait Returned<C>: Sized {
    /// The error is from outside the function: a bad argument, or a panic.
    fn returned(outcome: Result<Self>) -> C;
}

impl Returned<OrtStatusPtr> for Result<()> {
    fn returned(outcome: Result<Self>) -> OrtStatusPtr {
        status::of(outcome.flatten())
    }
}

impl Returned<OrtStatusPtr> for Box<status::Status> {
    fn returned(outcome: Result<Self>) -> OrtStatusPtr {
        outcome.map_or_else(Failure::failure, |status| OrtStatusPtr(status.into_c()))
    }
}

impl Returned<*const c_char> for &CStr {
    fn returned(outcome: Result<Self>) -> *const c_char {
        outcome.map_or_else(Failure::failure, CStr::as_ptr)
    }
}

/// What an entry returns when it has failed.
pub trait Failure {
    fn failure(error: Error) -> Self;
}

impl Failure for OrtStatusPtr {
    fn failure(error: Error) -> Self {
        status::of(Err(error))
    }
}

/// These can't carry an error, so the log gets it.
macro_rules! without_status {
    ($([$($generics:tt)*] $c:ty = $placeholder:expr;)*) => {$(
        impl<$($generics)*> Failure for $c {
            fn failure(error: Error) -> Self {
                env::warn(&error.message);
                $placeholder
            }
        }

        impl<$($generics)*> Returned<$c> for $c {
            fn returned(outcome: Result<Self>) -> Self {
                outcome.unwrap_or_else(Failure::failure)
            }
        }
    )*};
}

without_status! {
    [] () = ();
    [T] *const T = std::ptr::null();
    [T] *mut T = std::ptr::null_mut();
    [] bool = false;
    [] u32 = 0;
    [] i64 = 0;
    [] usize = 0;
    [] OrtErrorCode = OrtErrorCode::ORT_FAIL;
    [] OrtDeviceMemoryType = OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT;
    [] OrtHardwareDeviceType = OrtHardwareDeviceType::OrtHardwareDeviceType_CPU;
}

/// Does `work`, and turns a panic into an error.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::of_panic(&*panic)))
}

/// The function that `F` stands for. A function item has no bytes, so its type is all that is needed to call it.
fn function<F: Copy>() -> F {
    const { assert!(size_of::<F>() == 0) };
    // SAFETY: it has no bytes, and an entry is only made from a value of it, so there is one to copy.
    unsafe { mem::zeroed() }
}

/// # Safety
/// As [`FromC::from_c`].
unsafe fn argument<N: Name, C, A: FromC<C>>(raw: A::Raw, position: usize) -> Result<A> {
    // SAFETY: passed on.
    unsafe { A::from_c(raw) }.map_err(|error| within(error, format_args!("{}: argument {position}", N::NAME)))
}

/// The entries of one number of arguments.
macro_rules! entries {
    ($($position:literal $raw:ident $C:ident $A:ident),*) => {
        impl<N: Name, F, O: Returned<R>, R, $($C, $A: FromC<$C>),*> Call<N, F, ($($A,)*)>
            for unsafe extern "system" fn($($C),*) -> R
        where
            F: Copy + Fn($($A),*) -> O,
        {
            fn call(_: F) -> Self {
                unsafe extern "system" fn entry<N: Name, F, O: Returned<R>, R, $($C, $A: FromC<$C>),*>(
                    $($raw: $A::Raw),*
                ) -> R
                where
                    F: Copy + Fn($($A),*) -> O,
                {
                    // SAFETY: the caller follows the interface, and the arguments end with this call.
                    O::returned(guarded(|| Ok(function::<F>()($(unsafe { argument::<N, $C, $A>($raw, $position) }?),*))))
                }
                let entry: unsafe extern "system" fn($($A::Raw),*) -> R = entry::<N, F, O, R, $($C, $A),*>;
                // SAFETY: `FromC` promises that each raw argument is passed as the interface's is.
                unsafe { mem::transmute_copy(&entry) }
            }
        }

        impl<N: Name, F, O: IntoC<R>, R, $($C, $A: FromC<$C>),*> Get<N, F, ($($A,)*)>
            for unsafe extern "system" fn($($C,)* *mut R) -> OrtStatusPtr
        where
            F: Copy + Fn($($A),*) -> Result<O>,
        {
            fn get(_: F) -> Self {
                unsafe extern "system" fn entry<N: Name, F, O: IntoC<R>, R, $($C, $A: FromC<$C>),*>(
                    $($raw: $A::Raw,)* out: *mut R
                ) -> OrtStatusPtr
                where
                    F: Copy + Fn($($A),*) -> Result<O>,
                {
                    // SAFETY: the caller follows the interface, and the arguments end with this call.
                    status::of(guarded(|| unsafe {
                        let out: Out<R> = argument::<N, _, _>(out, <[usize]>::len(&[$($position),*]) + 1)?;
                        function::<F>()($(argument::<N, $C, $A>($raw, $position)?),*).map(|value| out.set(value))
                    }))
                }
                let entry: unsafe extern "system" fn($($A::Raw,)* *mut R) -> OrtStatusPtr =
                    entry::<N, F, O, R, $($C, $A),*>;
                // SAFETY: `FromC` promises that each raw argument is passed as the interface's is.
                unsafe { mem::transmute_copy(&entry) }
            }
        }

        impl<N: Name, R: Failure, $($C),*> Refuse<N> for unsafe extern "system" fn($($C),*) -> R {
            fn refuse() -> Self {
                // Any bits are a `MaybeUninit`, which is passed as its contents are.
                extern "system" fn entry<N: Name, R: Failure, $($C),*>($(_: mem::MaybeUninit<$C>),*) -> R {
                    R::failure(Error::new(Code::NotImplemented, format!("Frit does not implement {}", N::NAME)))
                }
                let entry: extern "system" fn($(mem::MaybeUninit<$C>),*) -> R = entry::<N, R, $($C),*>;
                // SAFETY: see above.
                unsafe { mem::transmute_copy(&entry) }
            }
        }
    };
}

/// Calls `entries` for each start of a list of arguments.
macro_rules! every_arity {
    ([$($done:tt)*]) => { entries!($($done)*); };
    ([] $position:literal $raw:ident $C:ident $A:ident $($rest:tt)*) => {
        entries!();
        every_arity!([$position $raw $C $A] $($rest)*);
    };
    ([$($done:tt)*] $position:literal $raw:ident $C:ident $A:ident $($rest:tt)*) => {
        entries!($($done)*);
        every_arity!([$($done)*, $position $raw $C $A] $($rest)*);
    };
}

every_arity!([]
    1 a C1 A1 2 b C2 A2 3 c C3 A3 4 d C4 A4 5 e C5 A5 6 f C6 A6 7 g C7 A7 8 h C8 A8 9 i C9 A9 10 j C10 A10
    11 k C11 A11 12 l C12 A12
);
