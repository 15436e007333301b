//! Shares what a back end makes of weights between the programs of one model.

use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::FxHashMap;

/// Packed or uploaded weights, each with its size in bytes, for as long as some program holds them.
pub struct WeightStore<K, V: ?Sized>(Mutex<FxHashMap<K, (Weak<V>, usize)>>);

impl<K, V: ?Sized> Default for WeightStore<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: ?Sized> WeightStore<K, V> {
    fn entries(&self) -> MutexGuard<'_, FxHashMap<K, (Weak<V>, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What is kept under `key`, or else what `make` gives. Other threads go on meanwhile, so two may both make it.
    pub fn get_or_make<E>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<(Arc<V>, usize), E>,
    ) -> Result<(Arc<V>, usize), E> {
        let kept = self.entries().get(&key).and_then(|(weak, bytes)| Some((weak.upgrade()?, *bytes)));
        kept.map_or_else(
            || make().inspect(|(made, bytes)| _ = self.entries().insert(key, (Arc::downgrade(made), *bytes))),
            Ok,
        )
    }

    /// Forgets what no program holds any more.
    pub fn prune(&self) {
        self.entries().retain(|_, (weak, _)| weak.strong_count() > 0);
    }
}
