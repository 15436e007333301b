//! Memory straight from the system, in huge pages where it allows.
//!
//! A model has many weights and scratch areas that are smaller than a huge page. On small pages they would miss the
//! translation cache, and land on arbitrary sets of the second-level cache. So they are cut from a common reserve.

use std::cell::RefCell;
use std::ptr::NonNull;

/// The size of a transparent huge page on x86-64, and on Arm with 4 kB pages.
const HUGE_PAGE: usize = 2 << 20;
/// The addresses that a thread sets aside at a time. They take no memory until they are touched.
const RESERVE: usize = 16 * HUGE_PAGE;

/// The smallest buffer that is worth pages of its own.
pub(crate) const THRESHOLD: usize = 32 << 10;

/// Whole pages of zeros that nobody has been given yet.
struct Reserve {
    start: NonNull<u8>,
    len: usize,
}

thread_local! {
    // One for each thread, because a fork could copy a lock while it is held.
    static SPARE: RefCell<Option<Reserve>> = const { RefCell::new(None) };
}

impl Reserve {
    /// Maps `len` bytes, which are whole pages, from the start of a huge page.
    fn new(len: usize) -> Option<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let roomy = len.checked_add(HUGE_PAGE)?;
        // SAFETY: a new anonymous mapping touches nothing else.
        let mapped = unsafe { libc::mmap(std::ptr::null_mut(), roomy, access, kind, -1, 0) };
        let mut all = Self { start: NonNull::new(mapped.cast()).filter(|_| mapped != libc::MAP_FAILED)?, len: roomy };
        let head = mapped.addr().next_multiple_of(HUGE_PAGE) - mapped.addr();
        drop(Self { start: all.take(head), len: head });
        let aligned = Self { start: all.take(len), len };
        // SAFETY: the pages are our own. This is only advice: where it is refused, small pages serve.
        unsafe { libc::madvise(aligned.start.as_ptr().cast(), len, libc::MADV_HUGEPAGE) };
        Some(aligned)
    }

    /// Gives away the first `len` bytes, which are whole pages.
    fn take(&mut self, len: usize) -> NonNull<u8> {
        assert!(len <= self.len);
        self.len -= len;
        // SAFETY: this is within the mapping, or at its end.
        let rest = unsafe { self.start.add(len) };
        std::mem::replace(&mut self.start, rest)
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: nobody has been given these pages.
            unsafe { unmap(self.start, self.len) };
        }
    }
}

/// Maps `len` zeroed bytes, on pages that they share with nothing else.
pub(crate) fn map(len: usize) -> Option<NonNull<u8>> {
    // SAFETY: asking has no effects.
    let len = len.checked_next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)?;
    let from_spare = |spare: &RefCell<Option<Reserve>>| {
        let mut spare = spare.borrow_mut();
        if spare.as_ref().is_none_or(|reserve| reserve.len < len) {
            *spare = Reserve::new(RESERVE);
        }
        spare.as_mut().map(|reserve| reserve.take(len))
    };
    let shared = if len <= RESERVE / 4 { SPARE.try_with(from_spare).ok().flatten() } else { None };
    shared.or_else(|| Some(Reserve::new(len)?.take(len)))
}

/// Gives pages back to the system.
///
/// # Safety
/// They must be pages that were mapped here, of which no part is used again.
pub(crate) unsafe fn unmap(start: NonNull<u8>, len: usize) {
    // SAFETY: these pages were mapped here, and no part of them is used again.
    unsafe { libc::munmap(start.as_ptr().cast(), len) };
}
