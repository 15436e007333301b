//! State: outputs that come back as inputs, such as a KV cache. It stays on the device between runs.
//!
//! State that a run rewrites whole has two buffers, which change places. A KV cache has one, with a capacity that doubles
//! when it is reached. Either way, a run that fails loses nothing.

mod plan;

use std::sync::Arc;

use frit_ir::{DType, Limits, Result, Sizes, Tensor, error};

use crate::{Backend, Inputs, Operand, Runner, Stored, TensorRef};
pub(crate) use plan::{Cache, Derivation, Source};
pub use plan::{CachePlan, FedBack};

/// The capacity that a cache starts with.
const LEAST_CAPACITY: usize = 64;

/// One tensor of state.
pub struct Entry {
    /// Its ports.
    pub pair: FedBack,
    /// The name of its input.
    pub name: Arc<str>,
    dtype: DType,
    /// The part of `value` that is in use.
    shape: Vec<usize>,
    value: Stored,
    /// Where the next value is written, unless that happens in place.
    spare: Option<Stored>,
    /// The axis of its rows, and which of [`State::fills`] says where the zeros start. A failed run may have written there.
    fill: Option<(usize, usize)>,
}

impl Entry {
    /// Its type and shape, without its elements.
    pub fn outline(&self) -> TensorRef<'_> {
        TensorRef { dtype: self.dtype, shape: &self.shape, bytes: &[] }
    }

    /// Its value, if that is on the host with no room to spare, as it is after [`State::unload`].
    pub fn on_host(&self) -> Option<&Tensor> {
        self.value.host().filter(|tensor| tensor.shape() == self.shape && self.fill.is_none())
    }

    fn set(&mut self, value: Tensor) {
        value.shape().clone_into(&mut self.shape);
        (self.dtype, self.value, self.spare, self.fill) = (value.dtype(), Stored::Host(value), None, None);
    }

    /// A copy on the host, cut or extended with zeros to `shape`.
    fn resized(&self, shape: &[usize], fills: &[Tensor], limits: &Limits) -> Result<Tensor> {
        let (stored, mut copy) = (self.value.to_host(limits)?, Tensor::zeros(self.dtype, shape, limits)?);
        let (size, mut in_use, bytes) = (self.dtype.size(), self.shape.clone(), copy.bytes_mut()?);
        let Some((axis, site)) = self.fill.filter(|_| !bytes.is_empty() && stored.count() > 0) else {
            copy_corner((stored.bytes(), stored.shape()), (bytes, shape), &in_use, size);
            return Ok(copy);
        };
        let from = stored.bytes().chunks(stored.bytes().len() / shape[0]);
        for ((from, to), &level) in
            from.zip(bytes.chunks_mut(bytes.len() / shape[0])).zip(&*fills[site].values::<i64>()?)
        {
            in_use[axis] = self.shape[axis].min(level as usize);
            copy_corner((from, &stored.shape()[1..]), (to, &shape[1..]), &in_use[1..], size);
        }
        Ok(copy)
    }
}

/// Copies the first `counts` positions of each axis between two dense tensors, with elements of `size` bytes.
fn copy_corner(from: (&[u8], &[usize]), to: (&mut [u8], &[usize]), counts: &[usize], size: usize) {
    if counts.contains(&0) {
        return;
    }
    if counts.len() <= 1 || from.1[1..] == counts[1..] && to.1[1..] == counts[1..] {
        let bytes = counts.iter().product::<usize>() * size;
        return to.0[..bytes].copy_from_slice(&from.0[..bytes]);
    }
    let step = |shape: &[usize]| shape[1..].iter().product::<usize>() * size;
    for (source, target) in from.0.chunks(step(from.1)).zip(to.0.chunks_mut(step(to.1))).take(counts[0]) {
        copy_corner((source, &from.1[1..]), (target, &to.1[1..]), &counts[1..], size);
    }
}

/// Raises each sequence's level to the row of `cache` after its last that is not zeros.
fn raise_levels(levels: &mut [i64], cache: &Tensor, axis: usize) {
    let (shape, bytes) = (cache.shape(), cache.bytes());
    let row = shape[axis + 1..].iter().product::<usize>() * cache.dtype().size();
    for (level, sequence) in levels.iter_mut().zip(bytes.chunks((bytes.len() / shape[0].max(1)).max(1))) {
        let ends = sequence.chunks(shape[axis] * row).filter_map(|plane| plane.iter().rposition(|&byte| byte != 0));
        *level = ends.map(|last| (last / row + 1) as i64).fold(*level, i64::max);
    }
}

/// A program that takes state where it is kept.
pub struct Stateful<'a> {
    /// The device.
    pub backend: &'a dyn Backend,
    /// Its [`Program::cache_plan`](crate::Program::cache_plan).
    pub plan: Option<&'a CachePlan>,
    /// What runs it.
    pub runner: &'a mut dyn Runner,
}

/// All the state of a session.
#[derive(Default)]
pub struct State {
    /// In the order of their inputs.
    entries: Vec<Entry>,
    /// The capacity, while the entries are laid out on the device and no run has failed since.
    loaded: Option<usize>,
    /// See [`Source::Fill`].
    fills: Vec<Tensor>,
    /// For each of the program's inputs, its tensor if that is made here.
    made: Vec<Tensor>,
    /// The true sizes of a run, and those that the program is given. They are kept for their memory, as is `shape`.
    sizes: Sizes,
    outer: Sizes,
    shape: Vec<usize>,
}

impl State {
    /// Its tensors.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Adds a tensor, in place of any that feeds the same input.
    pub fn insert(&mut self, pair: FedBack, name: Arc<str>, value: Tensor) -> Result<()> {
        self.unload()?;
        self.entries.retain(|entry| entry.pair.input != pair.input);
        let (dtype, shape, value) = (value.dtype(), value.shape().to_vec(), Stored::Host(value));
        let position = self.entries.partition_point(|entry| entry.pair.input < pair.input);
        self.entries.insert(position, Entry { pair, name, dtype, shape, value, spare: None, fill: None });
        Ok(())
    }

    /// Gives every entry its next value, after a run that took them from the host.
    pub fn replace(&mut self, values: Vec<Tensor>) {
        self.loaded = None;
        self.entries.iter_mut().zip(values).for_each(|(entry, value)| entry.set(value));
    }

    /// The value of an entry, on the host.
    pub fn value(&self, entry: &Entry) -> Result<Tensor> {
        match entry.on_host().filter(|_| self.loaded.is_none()) {
            Some(value) => Ok(value.clone()),
            None => entry.resized(&entry.shape, &self.fills, &Limits::default()),
        }
    }

    /// Brings every entry to the host, with no room to spare.
    pub fn unload(&mut self) -> Result<()> {
        self.loaded = None;
        for position in 0..self.entries.len() {
            let value = self.value(&self.entries[position])?;
            self.entries[position].set(value);
        }
        Ok(())
    }

    fn find(&self, input: usize) -> Option<usize> {
        self.entries.binary_search_by_key(&input, |entry| entry.pair.input).ok()
    }

    /// Runs `program`, and keeps the new state. `inputs` is not asked for that, and its places in `outputs` are left alone.
    ///
    /// A `Shape` or an `Input` error may only mean that this run can't grow the caches in place.
    pub fn run(
        &mut self,
        program: Stateful<'_>,
        inputs: Inputs<'_, '_>,
        outputs: &mut Vec<Stored>,
        limits: &Limits,
    ) -> Result<()> {
        self.outer.clear();
        let capacity = program.plan.map_or(Ok(0), |plan| self.prepare(plan, inputs, limits))?;
        if self.loaded != Some(capacity) {
            self.load(&program, capacity, limits)?;
        }
        let count = outputs.len();
        outputs.extend(self.made.drain(self.made.len() - self.fills.len()..).map(Stored::Host));
        self.exchange(outputs);
        let operand = |position: usize| {
            let input = match program.plan.map(|plan| &plan.sources[position]) {
                None => position,
                Some(&Source::Input(input)) => input,
                Some(&Source::Fill(site)) => return Operand::Host((&self.fills[site]).into()),
                Some(Source::Padded(..) | Source::Lengths) => return Operand::Host((&self.made[position]).into()),
            };
            self.find(input).map_or_else(|| Operand::Host(inputs(input)), |at| self.entries[at].value.operand())
        };
        let outcome = program.runner.execute(&operand, outputs, &self.outer, limits);
        self.exchange(outputs);
        self.made.extend(outputs.drain(count..).map(Stored::into_host));
        outcome.inspect_err(|_| self.loaded = None)?;

        let first = self.made.len() - self.fills.len();
        self.fills.swap_with_slice(&mut self.made[first..]);
        for Entry { value, spare, shape, .. } in &mut self.entries {
            if let Some(spare) = spare {
                std::mem::swap(value, spare);
                value.shape().clone_into(shape);
            }
        }
        for cache in program.plan.iter().flat_map(|plan| &plan.caches) {
            if let Some((length, at)) = cache.length.as_ref().zip(self.find(cache.pair.input)) {
                self.entries[at].shape[cache.axis] = self.sizes.length(length)?;
            }
        }
        Ok(())
    }

    /// Swaps the buffers that a run writes with what is in their places among `outputs`.
    fn exchange(&mut self, outputs: &mut [Stored]) {
        for Entry { pair, value, spare, .. } in &mut self.entries {
            std::mem::swap(spare.as_mut().unwrap_or(value), &mut outputs[pair.output]);
        }
    }

    /// Works out the sizes of a run, and makes the inputs that the model lacks. Gives the capacity that it needs.
    fn prepare(&mut self, plan: &CachePlan, inputs: Inputs<'_, '_>, limits: &Limits) -> Result<usize> {
        let mut sizes = std::mem::take(&mut self.sizes);
        let outline = |input| self.find(input).map_or_else(|| inputs(input), |at| self.entries[at].outline());
        plan.learn(&mut sizes, &outline)?;
        self.sizes = sizes;
        let needed = plan.bounded.iter().try_fold(0, |most, dim| self.sizes.length(dim).map(|size| size.max(most)))?;
        let capacity = match self.loaded {
            Some(capacity) if needed <= capacity => capacity,
            _ => needed.max(LEAST_CAPACITY).checked_next_power_of_two().unwrap_or(needed),
        };

        for symbol in &plan.outer {
            self.outer.set(symbol, self.sizes.get(symbol).ok_or_else(|| error!(Internal, "{symbol} has no value"))?);
        }
        self.sizes.set(&plan.capacity, capacity as i64);
        if self.made.len() < plan.sources.len() {
            self.made.resize(plan.sources.len(), Tensor::scalar(false));
        }
        for (source, tensor) in plan.sources.iter().zip(&mut self.made) {
            match source {
                Source::Padded(input, padded) => {
                    self.shape.clear();
                    padded.iter().try_for_each(|dim| self.sizes.length(dim).map(|length| self.shape.push(length)))?;
                    let TensorRef { dtype, shape, bytes } = inputs(*input);
                    tensor.reset(dtype, &self.shape, limits)?;
                    copy_corner((bytes, shape), (tensor.bytes_mut()?, &self.shape), shape, dtype.size());
                }
                Source::Lengths => {
                    tensor.reset(DType::I64, &[plan.lengths.len()], limits)?;
                    for (element, dim) in tensor.bytes_mut()?.as_chunks_mut().0.iter_mut().zip(&plan.lengths) {
                        *element = self.sizes.value(dim)?.to_le_bytes();
                    }
                }
                Source::Input(_) | Source::Fill(_) => {}
            }
        }
        Ok(capacity)
    }

    /// Puts every entry on the device, with the caches at this capacity.
    fn load(&mut self, Stateful { backend, plan, .. }: &Stateful<'_>, capacity: usize, limits: &Limits) -> Result<()> {
        self.unload()?;
        let (caches, sources) = plan.map_or((&[][..], 0), |plan| (&plan.caches[..], plan.sources.len()));
        let cache_of = |entry: &Entry| caches.iter().find(|cache| cache.pair == entry.pair);
        let mut levels =
            vec![Vec::new(); caches.iter().filter_map(|cache| cache.fill).max().map_or(0, |last| last + 1)];
        for entry in &self.entries {
            if let Some(&Cache { axis, fill: Some(site), .. }) = cache_of(entry) {
                levels[site].resize(entry.shape[0], 0);
                raise_levels(&mut levels[site], &self.value(entry)?, axis);
            }
        }
        // Runs write to these in turn, which they could not do to the vectors.
        let writable =
            |levels: Vec<i64>| Tensor::from_fn(DType::I64, &[levels.len()], limits, |at| Ok(levels[at].into()));
        self.fills = levels.into_iter().map(writable).collect::<Result<_>>()?;
        // The last of these take the fill levels that a run gives.
        self.made.resize(sources, Tensor::scalar(false));
        for levels in &self.fills {
            self.made.push(Tensor::zeros(DType::I64, levels.shape(), limits)?);
        }
        for entry in &mut self.entries {
            let (cache, mut shape) = (cache_of(entry), entry.shape.clone());
            if let Some(&Cache { axis, length: Some(_), .. }) = cache {
                shape[axis] = capacity;
            }
            // A run writes a cache in place, so nothing else may share its memory.
            let is_own = match &mut entry.value {
                Stored::Host(value) => value.shape() == shape && value.bytes_mut().is_ok(),
                Stored::Device(_) => false,
            };
            let value = if is_own { entry.value.to_host(limits)? } else { entry.resized(&shape, &[], limits)? };
            entry.value = backend.store(value)?;
            entry.spare = cache.is_none().then(|| backend.store(Tensor::scalar(false))).transpose()?;
            entry.fill = cache.and_then(|cache| Some((cache.axis, cache.fill?)));
        }
        self.loaded = Some(capacity);
        Ok(())
    }
}
