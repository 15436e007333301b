//! A short list of what was used last, such as a session's bindings.

use std::ops::{Deref, DerefMut};

/// Items in the order of their last use, the most recent first. Lookups are linear, and the usual one hits at once.
#[derive(Debug)]
pub struct Lru<T>(Vec<T>);

impl<T> Default for Lru<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Lru<T> {
    /// Moves the first item that `matches` to the front, and gives the position that it had.
    pub fn touch(&mut self, matches: impl FnMut(&T) -> bool) -> Option<usize> {
        self.0.iter().position(matches).inspect(|&found| self.0[..=found].rotate_right(1))
    }

    /// Puts `item` in front, and drops the oldest until there are at most `capacity`.
    pub fn insert(&mut self, item: T, capacity: usize) {
        self.0.truncate(capacity - 1);
        self.0.insert(0, item);
    }

    /// Keeps the items that `keep` accepts, which sees them in order.
    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.0.retain(keep);
    }

    /// Drops every item.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl<T> Deref for Lru<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Lru<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}
