//! Lets a recording notice that a tensor is no longer what was recorded.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The time for which one tensor keeps one type and shape. It equals only its clones.
#[derive(Clone, Default)]
pub struct Generation {
    has_ended: Arc<AtomicBool>,
}

impl Generation {
    /// Whether the tensor still has it, or had it when it was dropped.
    pub fn is_current(&self) -> bool {
        !self.has_ended.load(Ordering::Acquire)
    }

    /// Ends it for its clones, and starts the next one.
    pub(super) fn end(&mut self) {
        if Arc::strong_count(&self.has_ended) > 1 {
            std::mem::take(self).has_ended.store(true, Ordering::Release);
        }
    }
}

impl PartialEq for Generation {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.has_ended, &other.has_ended)
    }
}

impl Eq for Generation {}

impl Hash for Generation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.has_ended).hash(state);
    }
}
