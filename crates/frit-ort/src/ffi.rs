//! The forms that values take on each side of the boundary.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

use frit_ort_core::{Error, Result};
use ort_sys::os_char;

/// An object that callers hold as a pointer to the opaque type `C`.
pub trait Handle: Sized {
    type C;
}

macro_rules! handles {
    ($($rust:ty => $c:ident),* $(,)?) => {$(
        impl $crate::ffi::Handle for $rust {
            type C = ort_sys::$c;
        }
    )*};
}
pub(crate) use handles;

/// What an argument of the type `C` becomes.
///
/// # Safety
/// `Raw` must be passed to a function in the same way as `C`.
pub unsafe trait FromC<C>: Sized {
    /// `C` itself, or an integer in place of an enum: C allows any value there, and Rust does not.
    type Raw;

    /// # Safety
    /// A pointer must be null, or valid for the length of the call as the interface says.
    unsafe fn from_c(raw: Self::Raw) -> Result<Self>;
}

/// Implements [`FromC`] where `Raw` is `C`.
macro_rules! from_c {
    ($(impl[$($generics:tt)*] $c:ty => $rust:ty, |$raw:ident| $body:expr;)*) => {$(
        // SAFETY: the two types are the same.
        unsafe impl<$($generics)*> $crate::ffi::FromC<$c> for $rust {
            type Raw = $c;

            unsafe fn from_c($raw: $c) -> frit_ort_core::Result<Self> {
                $body
            }
        }
    )*};
}
pub(crate) use from_c;

pub fn null() -> Error {
    Error::invalid("it is null")
}

from_c! {
    // SAFETY: in each of these, a pointer that is not null is a box that this library gave out, and that is still alive.
    impl[T: Handle] *const T::C => &T, |raw| unsafe { raw.cast::<T>().as_ref() }.ok_or_else(null);
    // SAFETY: as above.
    impl[T: Handle] *mut T::C => &T, |raw| unsafe { raw.cast::<T>().as_ref() }.ok_or_else(null);
    // SAFETY: as above.
    impl[T: Handle] *const T::C => Option<&T>, |raw| Ok(unsafe { raw.cast::<T>().as_ref() });
    // SAFETY: as above, and the interface lets no two threads use an object that one of them changes.
    impl[T: Handle] *mut T::C => &mut T, |raw| unsafe { raw.cast::<T>().as_mut() }.ok_or_else(null);
    // SAFETY: as above, and the caller gives it up.
    impl[T: Handle] *mut T::C => Option<Box<T>>, |raw| Ok((!raw.is_null()).then(|| unsafe { Box::from_raw(raw.cast()) }));
    // SAFETY: the caller vouches for a string that ends in a zero.
    impl[] *const c_char => &str, |raw| unsafe { text(raw) };
    // SAFETY: the same.
    impl[] *const c_char => &CStr, |raw| unsafe { c_text(raw) };
    // SAFETY: the same.
    impl[] *const os_char => PathBuf, |raw| unsafe { path(raw) };
    impl[T] *const T => Array<T>, |raw| Ok(Array(raw));
    impl[T] *mut T => Buffer<T>, |raw| Ok(Buffer(raw));
    impl[T] *mut T => Out<T>, |raw| NonNull::new(raw).map(Out).ok_or_else(null);
    impl[] *mut c_void => *mut c_void, |raw| Ok(raw);
    impl[] usize => usize, |raw| Ok(raw);
    impl[] c_int => c_int, |raw| Ok(raw);
    impl[] u32 => u32, |raw| Ok(raw);
    impl[] i64 => i64, |raw| Ok(raw);
    impl[] bool => bool, |raw| Ok(raw);
    impl[] c_int => usize, |raw| count(raw.into());
    impl[] i64 => usize, |raw| count(raw);
}

fn count(number: i64) -> Result<usize> {
    usize::try_from(number).map_err(|_| Error::invalid(format!("it can't be {number}")))
}

/// Has each of these enums pass as its number, in both directions.
macro_rules! enums {
    ($($c:ident),*) => {$(
        // SAFETY: the enum is `repr(i32)`.
        unsafe impl FromC<ort_sys::$c> for c_int {
            type Raw = c_int;

            unsafe fn from_c(raw: c_int) -> Result<Self> {
                Ok(raw)
            }
        }

        // SAFETY: the same.
        unsafe impl IntoC<ort_sys::$c> for c_int {
            type Raw = c_int;

            fn into_c(self) -> c_int {
                self
            }
        }
    )*};
}

enums!(
    ExecutionMode,
    GraphOptimizationLevel,
    ONNXTensorElementDataType,
    ONNXType,
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtErrorCode,
    OrtLanguageProjection,
    OrtLoggingLevel,
    OrtMemType,
    OrtMemoryInfoDeviceType
);

/// What becomes a result of the type `C`.
///
/// # Safety
/// `Raw` must have the layout of `C`.
pub unsafe trait IntoC<C> {
    /// As [`FromC::Raw`].
    type Raw;

    fn into_c(self) -> Self::Raw;
}

macro_rules! into_c {
    ($(impl[$($generics:tt)*] $rust:ty => $c:ty, |$value:ident| $body:expr;)*) => {$(
        // SAFETY: the two types are the same.
        unsafe impl<$($generics)*> $crate::ffi::IntoC<$c> for $rust {
            type Raw = $c;

            fn into_c(self) -> $c {
                let $value = self;
                $body
            }
        }
    )*};
}

into_c! {
    impl[T: Handle] Box<T> => *mut T::C, |value| Box::into_raw(value).cast();
    impl[T: Handle] &T => *const T::C, |value| ptr::from_ref(value).cast();
    impl[T: Handle] Option<&T> => *const T::C, |value| value.map_or(ptr::null(), |value| ptr::from_ref(value).cast());
    impl[] &CStr => *const c_char, |value| value.as_ptr();
    impl[T] *mut T => *mut T, |value| value;
    impl[T] *mut T => *const T, |value| value;
    impl[T] *const T => *const T, |value| value;
    impl[] () => (), |value| value;
    impl[] bool => bool, |value| value;
    impl[] bool => c_int, |value| value.into();
    impl[] c_int => c_int, |value| value;
    impl[] u32 => u32, |value| value;
    impl[] i64 => i64, |value| value;
    impl[] u64 => u64, |value| value;
    impl[] usize => usize, |value| value;
}

/// The place for one result.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    pub fn set<V: IntoC<T>>(&self, value: V) {
        // SAFETY: the caller passed this as a place for a `T`, whose layout the raw value has.
        unsafe { self.0.cast().write(value.into_c()) }
    }

    /// # Safety
    /// The interface must say that the caller has put a value there.
    pub unsafe fn get(&self) -> T {
        // SAFETY: it is then initialized.
        unsafe { self.0.read() }
    }
}

/// The caller's elements, whose number is another argument.
pub struct Array<T>(*const T);

impl Array<c_void> {
    pub fn bytes(&self) -> Array<u8> {
        Array(self.0.cast())
    }
}

impl<T> Array<T> {
    pub fn at(start: *const T) -> Self {
        Self(start)
    }

    /// # Safety
    /// `length` must be the number that the caller gave for it, and the result must not outlive the call.
    pub unsafe fn slice<'a>(&self, length: usize) -> Result<&'a [T]> {
        match (length, self.0.is_null()) {
            (0, _) => Ok(&[]),
            (_, true) => Err(Error::invalid(format!("an array of {length} elements is null"))),
            // SAFETY: the caller vouches for this many elements.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, length) }),
        }
    }

    /// Converts each element as if it were an argument. `what` names one in an error.
    ///
    /// # Safety
    /// As [`Array::slice`].
    pub unsafe fn each<V: FromC<T, Raw = T>>(&self, length: usize, what: &str) -> Result<Vec<V>>
    where
        T: Copy,
    {
        // SAFETY: the caller vouches for the elements, and for what they point to.
        let convert =
            |(index, &raw)| unsafe { V::from_c(raw) }.map_err(|error| within(error, format!("{what} {index}")));
        // SAFETY: passed on.
        unsafe { self.slice(length) }?.iter().enumerate().map(convert).collect()
    }
}

/// The caller's room for elements, whose number is another argument.
pub struct Buffer<T>(*mut T);

impl<T> Buffer<T> {
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }

    /// What the caller has put there.
    pub fn contents(&self) -> Array<T> {
        Array(self.0)
    }

    /// Writes `values` from its start. They must fit into `room` elements.
    ///
    /// # Safety
    /// `room` must be the number that the caller gave for it.
    pub unsafe fn fill(&self, room: usize, values: &[T]) -> Result<()> {
        if values.len() > room {
            return Err(Error::invalid(format!("a buffer has room for {room} elements, not {}", values.len())));
        }
        if !values.is_empty() {
            let start = NonNull::new(self.0).ok_or_else(|| Error::invalid("a buffer is null"))?;
            // SAFETY: the caller vouches for the room, which can't overlap a slice of this library's.
            unsafe { start.as_ptr().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        }
        Ok(())
    }
}

impl Buffer<c_void> {
    pub fn bytes(&self) -> Buffer<u8> {
        Buffer(self.0.cast())
    }
}

/// # Safety
/// `raw` must be null, or a string that ends in a zero and outlives the result.
unsafe fn c_text<'a>(raw: *const c_char) -> Result<&'a CStr> {
    // SAFETY: passed on.
    if raw.is_null() { Err(null()) } else { Ok(unsafe { CStr::from_ptr(raw) }) }
}

/// # Safety
/// As [`c_text`].
unsafe fn text<'a>(raw: *const c_char) -> Result<&'a str> {
    // SAFETY: passed on.
    unsafe { c_text(raw) }?.to_str().map_err(|_| Error::invalid("it is not UTF-8"))
}

/// # Safety
/// As [`c_text`].
#[cfg(unix)]
unsafe fn path(raw: *const os_char) -> Result<PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: passed on.
    Ok(std::ffi::OsStr::from_bytes(unsafe { c_text(raw) }?.to_bytes()).into())
}

/// # Safety
/// As [`c_text`].
#[cfg(windows)]
unsafe fn path(raw: *const os_char) -> Result<PathBuf> {
    use std::os::windows::ffi::OsStringExt;
    if raw.is_null() {
        return Err(null());
    }
    // SAFETY: nothing is read past the zero.
    let units: Vec<_> = (0..).map(|at| unsafe { raw.add(at).read() }).take_while(|&unit| unit != 0).collect();
    Ok(std::ffi::OsString::from_wide(&units).into())
}

/// `text` as C sees it, which is up to its first zero.
pub fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

/// The same error, with the place where it happened in front.
pub fn within(error: Error, place: impl std::fmt::Display) -> Error {
    Error::new(error.code, format!("{place}: {error}"))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Frees any object.
pub fn release<T>(object: Option<Box<T>>) {
    drop(object);
}

/// Makes any object that needs no arguments.
pub fn create<T: Default>() -> Result<Box<T>> {
    Ok(Box::default())
}
