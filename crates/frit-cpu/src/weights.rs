//! Computes and packs weights, one at a time, and shares them between the programs of one model.

use std::any::{Any, TypeId};
use std::sync::Arc;

use frit_compiler::{Precision, Program, Runner as _, Stored, View, Weight, WeightStore};
use frit_ir::{Context, DType, Limits, Result, Sizes, Tensor, error};
use frit_simd::Layout;
use rustc_hash::FxHashSet;

use crate::loaded::Loaded;
use crate::runner::Runner;
use crate::{Cpu, Machine, binding};

/// A mapped weight up to this size is copied. Touching it in place would keep the pages around it in memory too.
const COPIED_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    weight: Weight,
    window: Option<(usize, Vec<usize>, Vec<isize>)>,
    form: (TypeId, String),
}

pub type Store = WeightStore<Key, dyn Any + Send + Sync>;

/// A weight's elements as a step sees them. They need not be aligned.
pub struct Elements<'a> {
    pub dtype: DType,
    /// The whole buffer.
    pub bytes: &'a [u8],
    /// Where the view starts, in elements.
    pub offset: usize,
    pub layout: Layout,
}

/// The loading of one program and its subprograms.
pub struct Loader<'a> {
    pub machine: Machine,
    pub limits: &'a Limits,
    cpu: &'a Cpu,
    /// Whether the program computes a weight. It then reads its own in place, once.
    computes_constant: bool,
    counted: FxHashSet<Key>,
    /// The size of the distinct weights so far.
    pub bytes: usize,
    /// The last weight that was computed only to be packed, whose pages the next one reuses.
    spare: Option<Tensor>,
}

impl<'a> Loader<'a> {
    pub fn new(cpu: &'a Cpu, precision: Precision, limits: &'a Limits) -> Self {
        Self {
            machine: Machine { allows_bf16: precision == Precision::Bf16, ..cpu.machine },
            limits,
            cpu,
            computes_constant: false,
            counted: FxHashSet::default(),
            bytes: 0,
            spare: None,
        }
    }

    /// What `pack` makes of the weight that `view` shows, or nothing if it shows no weight, or a part that sizes choose.
    ///
    /// `pack` also gives its result's size in bytes. It is not called if any program of the model has the same view in
    /// the same `form`, which must therefore spell out every setting that `pack` depends on.
    pub fn pack<T: Any + Send + Sync>(
        &mut self,
        program: &Program,
        view: &View,
        form: &str,
        pack: impl FnOnce(Elements<'_>) -> Result<(T, usize)>,
    ) -> Result<Option<Arc<T>>> {
        let mut is_static = true;
        view.for_each_symbol(&mut |_| is_static = false);
        let Some(weight) = program.weight(view).filter(|_| is_static) else { return Ok(None) };
        let (offset, layout) = binding::resolve(program, view, &Sizes::default())?;
        let window = Some((offset, layout.shape.clone(), layout.strides.clone()));
        let form = if self.machine.allows_bf16 { format!("{form} in bf16") } else { form.to_owned() };
        let key = Key { weight: weight.clone(), window, form: (TypeId::of::<T>(), form) };
        let packed = self.shared(key, |loader| {
            let bytes = frit_ir::byte_size(view.dtype, &layout.shape)?;
            loader.limits.check_memory(loader.bytes.saturating_add(bytes), "with its weights, the model")?;
            let spare = loader.spare.take_if(|_| weight.as_tensor().is_none());
            let tensor = loader.compute(weight, spare)?;
            let packed = pack(Elements { dtype: view.dtype, bytes: tensor.bytes(), offset, layout })?;
            weight.sources().for_each(Tensor::release);
            if weight.as_tensor().is_none() {
                loader.spare = Some(tensor);
            }
            Ok(packed)
        });
        packed.map(Some)
    }

    /// The weight's elements, for kernels that read them as they are.
    pub fn plain(&mut self, weight: &Weight, needs_alignment: bool) -> Result<Arc<Tensor>> {
        let in_place = weight.as_tensor().filter(|tensor| {
            let is_aligned = tensor.bytes().as_ptr().addr().is_multiple_of(tensor.dtype().size());
            (is_aligned || !needs_alignment) && (self.computes_constant || tensor.bytes().len() > COPIED_BYTES)
        });
        let form = (TypeId::of::<Tensor>(), if in_place.is_some() { "in place" } else { "copied" }.to_owned());
        self.shared(Key { weight: weight.clone(), window: None, form }, |loader| {
            let tensor = match (in_place, weight.as_tensor()) {
                (Some(tensor), _) => return Ok((tensor.clone(), tensor.bytes().len())),
                (None, Some(tensor)) => Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes())?,
                (None, None) => loader.compute(weight, None)?,
            };
            weight.sources().for_each(Tensor::release);
            let bytes = tensor.bytes().len();
            Ok((tensor, bytes))
        })
    }

    fn shared<T: Any + Send + Sync>(
        &mut self,
        key: Key,
        make: impl FnOnce(&mut Self) -> Result<(T, usize)>,
    ) -> Result<Arc<T>> {
        self.limits.check_time()?;
        let cpu = self.cpu;
        let make = || make(self).map(|(made, bytes)| (Arc::new(made) as _, bytes));
        let (made, bytes) = cpu.weights.get_or_make(key.clone(), make)?;
        if self.counted.insert(key) && !self.computes_constant {
            self.bytes += bytes;
            self.limits.check_memory(self.bytes, "with its weights, the model")?;
        }
        made.downcast().map_err(|_| error!(Internal, "a weight was packed as another type"))
    }

    /// Computes a lazy constant with the same kernels that run models.
    fn compute(&self, weight: &Weight, spare: Option<Tensor>) -> Result<Tensor> {
        if let Some(tensor) = weight.as_tensor() {
            return Ok(tensor.clone());
        }
        let mut loader = Loader { computes_constant: true, ..Loader::new(self.cpu, Precision::F32, self.limits) };
        let program = Loaded::new(weight.program(self.cpu)?, &mut loader)?;
        let mut outputs = [spare.map(Stored::Host).unwrap_or_default()];
        let no_inputs = |_| unreachable!("a constant has no inputs");
        Runner::new(program)
            .execute(&no_inputs, &mut outputs, &Sizes::default(), self.limits)
            .context(|| "a constant")?;
        let [tensor] = outputs.map(Stored::into_host);
        Ok(tensor)
    }
}
