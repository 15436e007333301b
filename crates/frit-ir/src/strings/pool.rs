//! The strings that the handles in a graph stand for.

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use hashbrown::HashTable;
use rustc_hash::FxHashMap;

use super::{Listed, StringList, out_of_memory, renumbered};
use crate::{CustomOp, DType, Limits, Result, Results, Tensor, bail, error};

thread_local! {
    static CURRENT: RefCell<Option<StringPool>> = const { RefCell::new(None) };
}

/// Different strings, each with its handle. The empty one always has the handle 0.
///
/// Importing a model fills one pool with its constants. Each run then has a [child](StringPool::child) of that, which is
/// dropped with the run. Like [`interruptibly`](crate::interruptibly), a pool belongs to the calling thread, which is
/// where every device runs its host steps.
#[derive(Clone, Debug, Default)]
pub struct StringPool {
    /// Its strings have the lower handles.
    parent: Option<Arc<StringPool>>,
    list: StringList,
    /// Positions in `list`, by the hash of their text.
    index: HashTable<u32>,
    /// It is seeded, as the strings may come from anyone.
    hasher: RandomState,
}

/// Does `work` with `pool` as the thread's, and then puts back what the thread had.
fn with_current<T>(pool: &mut Option<StringPool>, work: impl FnOnce() -> T) -> T {
    struct SwapBack<'a>(&'a mut Option<StringPool>);
    impl Drop for SwapBack<'_> {
        fn drop(&mut self) {
            *self.0 = CURRENT.replace(self.0.take());
        }
    }
    *pool = CURRENT.replace(pool.take());
    let _swap_back = SwapBack(pool);
    work()
}

fn current<T>(action: impl FnOnce(&mut StringPool) -> Result<T>) -> Result<T> {
    CURRENT.with_borrow_mut(|pool| match pool {
        Some(pool) => action(pool),
        None => bail!(Unsupported, "only an ONNX model can compute with strings"),
    })
}

impl StringPool {
    /// A pool that starts with these strings, and leaves them as they are.
    #[must_use]
    pub fn child(self: &Arc<Self>) -> Self {
        Self { parent: Some(Arc::clone(self)), hasher: self.hasher.clone(), ..Self::default() }
    }

    /// Does `work`, in which all handles are this pool's. It gives the pool back with the strings that were added.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> (T, Self) {
        let mut pool = Some(self);
        let result = with_current(&mut pool, work);
        (result, pool.unwrap_or_default())
    }

    /// A copy of the pool that has been entered, or else an empty one.
    pub fn snapshot() -> Self {
        CURRENT.with_borrow(Clone::clone).unwrap_or_default()
    }

    /// `tensor` as a graph takes it: with handles in place of any strings that it carries.
    pub fn intern(tensor: &Tensor, limits: &Limits) -> Result<Tensor> {
        let Some(list) = tensor.string_list() else { return Ok(tensor.clone()) };
        let mut last = (usize::MAX, 0);
        current(|pool| {
            renumbered(tensor, limits, |position| {
                if position != last.0 {
                    last = (position, pool.insert(list.get(position), limits)?);
                }
                Ok(last.1)
            })
        })
    }

    /// The inverse of [`StringPool::intern`]. The result has its own copy of each different string.
    pub fn resolve(tensor: &Tensor, limits: &Limits) -> Result<Tensor> {
        if tensor.dtype() != DType::String || tensor.string_list().is_some() {
            return Ok(tensor.clone());
        }
        let (mut list, mut copied) = (StringList::default(), FxHashMap::default());
        let positions = current(|pool| {
            renumbered(tensor, limits, |handle| {
                if let Some(&position) = copied.get(&handle) {
                    return Ok(position);
                }
                let text = pool.get(handle).ok_or_else(|| error!(Internal, "no string has the handle {handle}"))?;
                list.push(&[text], pool.bytes() + copied.capacity() * size_of::<[usize; 2]>(), limits)?;
                copied.try_reserve(1).map_err(|_| out_of_memory(list.bytes()))?;
                copied.insert(handle, list.len() - 1);
                Ok(list.len() - 1)
            })
        })?;
        Listed { positions, list }.into_tensor()
    }

    /// The memory that it holds beyond its parent's.
    fn bytes(&self) -> usize {
        self.list.bytes() + self.index.allocation_size()
    }

    /// The handle of the first string in its own list.
    fn first_handle(&self) -> usize {
        self.parent.as_ref().map_or(1, |parent| parent.first_handle() + parent.list.len())
    }

    fn get(&self, handle: usize) -> Option<&str> {
        match handle.checked_sub(self.first_handle()) {
            Some(position) => (position < self.list.len()).then(|| self.list.get(position)),
            None => self.parent.as_ref().map_or(Some(""), |parent| parent.get(handle)),
        }
    }

    fn find(&self, text: &str, hash: u64) -> Option<usize> {
        match self.index.find(hash, |&position| self.list.get(position as usize) == text) {
            Some(&position) => Some(self.first_handle() + position as usize),
            None => self.parent.as_ref().map_or(text.is_empty().then_some(0), |parent| parent.find(text, hash)),
        }
    }

    fn insert(&mut self, text: &str, limits: &Limits) -> Result<usize> {
        let hash = self.hasher.hash_one(text);
        if let Some(handle) = self.find(text, hash) {
            return Ok(handle);
        }
        let position = self.list.len();
        self.list.push(&[text], self.index.allocation_size(), limits)?;
        let rehash = |&position: &u32| self.hasher.hash_one(self.list.get(position as usize));
        self.index.try_reserve(1, rehash).map_err(|_| out_of_memory(self.list.bytes()))?;
        self.index.insert_unique(hash, position as u32, rehash);
        Ok(self.first_handle() + position)
    }
}

/// Runs a custom operator, which takes and gives strings with their text.
pub(crate) fn run_with_text(
    operator: &dyn CustomOp,
    inputs: &[Tensor],
    results: &Results,
    limits: &Limits,
) -> Result<Vec<Tensor>> {
    let mut dtypes = inputs.iter().map(Tensor::dtype).chain(results.types.iter().map(|ty| ty.dtype));
    if !(dtypes.any(|dtype| dtype == DType::String) && operator.reads_strings()) {
        return with_current(&mut None, || operator.run(inputs, limits));
    }
    let inputs: Vec<_> = inputs.iter().map(|input| StringPool::resolve(input, limits)).collect::<Result<_>>()?;
    let copied: usize = inputs.iter().filter_map(Tensor::string_list).map(StringList::bytes).sum();
    let pooled = CURRENT.with_borrow(|pool| pool.as_ref().map_or(0, StringPool::bytes));
    // The operator may compile or run another model, whose handles are not this pool's.
    let outputs = with_current(&mut None, || operator.run(&inputs, &limits.holding(copied + pooled)))?;
    drop(inputs);
    let limits = limits.holding(outputs.iter().filter_map(Tensor::string_list).map(StringList::bytes).sum());
    outputs.iter().map(|output| StringPool::intern(output, &limits)).collect()
}
