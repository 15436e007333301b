//! Aligned memory for arenas, scratch and packed weights.

use std::alloc;
use std::fmt;
use std::ptr::NonNull;

/// The size of a transparent huge page on x86-64, and on Arm with 4 kB pages.
const HUGE_PAGE: usize = 2 << 20;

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
/// A large buffer is mapped straight from the system. Its pages then cost nothing until they are touched, are huge
/// pages where the system allows, and are given back when the buffer is dropped.
#[derive(Debug)]
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the buffer owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above. Writing through `as_ptr` is the writer's responsibility.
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
        // SAFETY: the bytes are owned, initialised and aligned, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len / size_of::<T>()) }
    }

    /// The contents, as many whole elements as fit.
    pub fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        const { assert!(align_of::<T>() <= Self::ALIGN) };
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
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
            Some(_) if self.len >= pages::THRESHOLD => unsafe { pages::unmap(self.as_ptr(), self.len) },
            // SAFETY: the block came from `alloc_zeroed` with this layout.
            Some(layout) if self.len > 0 => unsafe { alloc::dealloc(self.as_ptr(), layout) },
            _ => {}
        }
    }
}

/// The layout of a heap block of `len` bytes, unless that is too large to address with room to align it.
fn heap_layout(len: usize) -> Option<alloc::Layout> {
    isize::try_from(len.checked_add(2 * HUGE_PAGE)?).ok()?;
    alloc::Layout::from_size_align(len, Buffer::ALIGN).ok()
}

#[cfg(target_os = "linux")]
mod pages {
    use super::{HUGE_PAGE, NonNull};

    /// The smallest buffer that is worth a mapping of its own.
    pub const THRESHOLD: usize = 256 << 10;

    /// Maps `len` zeroed bytes, starting on a huge page if they can fill one.
    pub fn map(len: usize) -> Option<NonNull<u8>> {
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping touches nothing else, and only its own unused ends are unmapped.
        unsafe {
            let len = len.next_multiple_of(libc::sysconf(libc::_SC_PAGESIZE) as usize);
            let mapped = libc::mmap(std::ptr::null_mut(), len + slack, access, kind, -1, 0);
            if mapped == libc::MAP_FAILED {
                return None;
            }
            let mut start = mapped.cast::<u8>();
            if slack > 0 {
                let head = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
                if head > 0 {
                    unmap(start, head);
                }
                start = start.add(head);
                unmap(start.add(len), slack - head);
                // Only advice: where it is refused, small pages serve.
                libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE);
            }
            NonNull::new(start)
        }
    }

    /// # Safety
    /// The range must start on a page of a mapping made by [`map`], and must not be used again.
    pub unsafe fn unmap(start: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(start.cast(), len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_zeroed_and_writable() {
        for len in [0, 1, 4097, 300_000, HUGE_PAGE, 2 * HUGE_PAGE + 5] {
            let mut buffer = Buffer::zeroed(len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % Buffer::ALIGN), (len, 0));
            assert!(buffer.as_slice::<u8>().iter().all(|&byte| byte == 0));
            buffer.as_mut_slice::<u8>().fill(7);
            assert_eq!(buffer.as_slice::<u32>(), vec![0x0707_0707; len / 4]);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [usize::MAX, isize::MAX as usize, isize::MAX as usize - 4 * HUGE_PAGE] {
            assert_eq!(Buffer::zeroed(bytes).unwrap_err(), OutOfMemory { bytes });
        }
    }
}
