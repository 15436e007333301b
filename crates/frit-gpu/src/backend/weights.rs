//! Computes weights on the host and uploads them, one at a time, and shares them between the programs of one model.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use frit_compiler::{Backend, Options, Program, Weight, compile};
use frit_ir::{Context, DType, Graph, Limits, Result, Tensor, TensorType};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Buffer, Gpu};

/// A weight, and the type that it is stored in.
type Key = (Weight, DType);

/// What has been uploaded, for as long as some program holds it.
pub struct Store {
    host: Box<dyn Backend>,
    uploaded: Mutex<FxHashMap<Key, Weak<Buffer>>>,
}

/// The loading of one program and its subprograms.
pub struct Loader<'a> {
    store: &'a Store,
    gpu: &'a Gpu,
    pub limits: &'a Limits,
    counted: FxHashSet<Key>,
    /// The size of the distinct weights so far.
    pub bytes: usize,
}

impl Store {
    pub fn new(host: Box<dyn Backend>) -> Self {
        Self { host, uploaded: Mutex::default() }
    }

    fn uploaded(&self) -> MutexGuard<'_, FxHashMap<Key, Weak<Buffer>>> {
        self.uploaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn loader<'a>(&'a self, gpu: &'a Gpu, limits: &'a Limits) -> Loader<'a> {
        self.uploaded().retain(|_, buffer| buffer.strong_count() > 0);
        Loader { store: self, gpu, limits, counted: FxHashSet::default(), bytes: 0 }
    }
}

impl Loader<'_> {
    /// The weight on the device, as `dtype`. It takes `bytes` there.
    pub fn upload(&mut self, weight: &Weight, dtype: DType, bytes: usize) -> Result<Arc<Buffer>> {
        self.limits.check_time()?;
        let key = (weight.clone(), dtype);
        if self.counted.insert(key.clone()) {
            self.bytes = self.bytes.saturating_add(bytes);
            self.limits.check_memory(self.bytes, "with its weights, the model")?;
        }
        if let Some(known) = self.store.uploaded().get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let buffer = Arc::new(self.gpu.upload(self.compute(weight, dtype).context(|| "a constant")?.bytes())?);
        weight.sources().for_each(Tensor::release);
        self.store.uploaded().insert(key, Arc::downgrade(&buffer));
        Ok(buffer)
    }

    fn compute(&self, weight: &Weight, dtype: DType) -> Result<Tensor> {
        let host = &*self.store.host;
        let tensor =
            weight.as_tensor().map_or_else(|| self.run(weight.program(host)?, &[]), |tensor| Ok(tensor.clone()))?;
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        let mut graph = Graph::new();
        let wide = graph.input("wide", TensorType::of(&tensor))?;
        let narrow = graph.cast(wide, dtype)?;
        graph.output("narrow", narrow);
        self.run(compile(&graph, host, &Options::default())?, &[tensor])
    }

    fn run(&self, program: Program, inputs: &[Tensor]) -> Result<Tensor> {
        let (mut runner, mut outputs) = (self.store.host.load(program, self.limits)?.runner(), [Tensor::scalar(false)]);
        runner.run(&|position| (&inputs[position]).into(), &mut outputs, self.limits)?;
        let [tensor] = outputs;
        Ok(tensor)
    }
}
