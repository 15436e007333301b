//! Aligned memory for arenas, scratch and packed weights.

use std::alloc;
use std::fmt;
use std::ptr::NonNull;

#[cfg(target_os = "linux")]
use crate::pages;

/// The system refused an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub bytes: usize,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out of memory: could not allocate {} bytes", self.bytes)
    }
}

impl std::error::Error for OutOfMemory {}

/// Zeroed bytes that start on a cache line.
///
/// All but a small buffer is mapped straight from the system, in huge pages where that allows. Those cost nothing until
/// they are touched. The system may keep one that a dropped buffer shared with others, until it needs the memory.
#[derive(Debug)]
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the buffer owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: shared references only read. Whoever writes through `as_ptr` must keep others off those bytes.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The alignment of the first byte.
    pub const ALIGN: usize = 64;

    /// Allocates `len` zeroed bytes.
    ///
    /// # Errors
    /// When the system has no such block to give.
    pub fn zeroed(len: usize) -> Result<Self, OutOfMemory> {
        let start = match heap_layout(len) {
            _ if len == 0 => return Ok(Self::default()),
            None => None,
            #[cfg(target_os = "linux")]
            Some(_) if len >= pages::THRESHOLD => pages::map(len),
            // SAFETY: the layout's size is not zero.
            Some(layout) => NonNull::new(unsafe { alloc::alloc_zeroed(layout) }),
        };
        start.map(|start| Self { start, len }).ok_or(OutOfMemory { bytes: len })
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte. It may be written through while no slice of the buffer is alive.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The contents, as many whole elements as fit.
    pub fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        const { assert!(align_of::<T>() <= Self::ALIGN) };
        // SAFETY: the bytes are owned, initialized and aligned, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len / size_of::<T>()) }
    }

    /// The contents, as many whole elements as fit.
    pub fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        const { assert!(align_of::<T>() <= Self::ALIGN) };
        // SAFETY: the memory is initialized and aligned, any bits are a `T`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr().cast(), self.len / size_of::<T>()) }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self { start: NonNull::without_provenance(const { std::num::NonZero::new(Self::ALIGN).unwrap() }), len: 0 }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match heap_layout(self.len) {
            #[cfg(target_os = "linux")]
            // SAFETY: a buffer of this size came from `pages::map`, and is not used again.
            Some(_) if self.len >= pages::THRESHOLD => unsafe { pages::unmap(self.start, self.len) },
            // SAFETY: the block came from `alloc_zeroed` with this layout.
            Some(layout) if self.len > 0 => unsafe { alloc::dealloc(self.as_ptr(), layout) },
            _ => {}
        }
    }
}

/// The layout of a heap block of `len` bytes, unless that is too large to address.
fn heap_layout(len: usize) -> Option<alloc::Layout> {
    alloc::Layout::from_size_align(len, Buffer::ALIGN).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_zeroed_and_writable() {
        for len in [0, 1, 4097, 300_000, 2 << 20, (12 << 20) + 5] {
            let mut buffer = Buffer::zeroed(len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % Buffer::ALIGN), (len, 0));
            assert!(buffer.as_slice::<u8>().iter().all(|&byte| byte == 0));
            buffer.as_mut_slice::<u8>().fill(7);
            assert_eq!(buffer.as_slice::<u32>(), vec![0x0707_0707; len / 4]);
        }
    }

    #[test]
    fn neighbors_outlive_each_other_and_their_thread() {
        let filled = |number: u8| {
            let mut buffer = Buffer::zeroed(33_000 + usize::from(number) * 50_001).unwrap();
            assert!(buffer.as_slice::<u8>().iter().step_by(999).all(|&byte| byte == 0));
            buffer.as_mut_slice::<u8>().fill(number);
            (number, buffer)
        };
        let kept = std::thread::spawn(move || Vec::from_iter((0..40).map(filled).filter(|(number, _)| number % 3 > 0)));
        for (number, buffer) in kept.join().unwrap() {
            assert!(buffer.as_slice::<u8>() == vec![number; buffer.len()]);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [usize::MAX, isize::MAX as usize, isize::MAX as usize - (8 << 20)] {
            assert_eq!(Buffer::zeroed(bytes).unwrap_err(), OutOfMemory { bytes });
        }
    }
}
