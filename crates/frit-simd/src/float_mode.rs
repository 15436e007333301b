//! Whether a thread's arithmetic takes subnormal numbers for zero.

use std::arch::asm;

/// The bits of the floating-point control register that say so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FloatMode(usize);

/// Flush-to-zero, and on x86 denormals-are-zero.
const FLUSHING: usize = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };

fn read_register() -> usize {
    let mut bits = 0;
    // SAFETY: this copies a register to `bits`, whose lower half comes first on x86.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags));
    }
    bits
}

impl FloatMode {
    pub fn current() -> Self {
        Self(read_register() & FLUSHING)
    }

    /// Makes it this thread's.
    pub fn enter(self) {
        let old = read_register();
        let new = old & !FLUSHING | self.0;
        if new != old {
            // SAFETY: only the treatment of subnormal numbers changes, on which no kernel's addresses depend.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!("ldmxcsr [{}]", in(reg) &raw const new, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!("msr fpcr, {}", in(reg) new, options(nostack, preserves_flags));
            }
        }
    }
}

/// Does `work` with subnormal operands and results taken for zero, on this thread and in the tasks that it hands out.
pub fn flushing_subnormals<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(FloatMode);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.enter();
        }
    }
    let _restore = Restore(FloatMode::current());
    FloatMode(FLUSHING).enter();
    work()
}
