//! A session's state in a GPU's memory.

use std::sync::Arc;

use frit_compiler::{Inputs, Runner, TensorRef};
use frit_gpu::backend::Kept;
use frit_ir::{Limits, error};

use super::dispatch::{Getter, Given};
use super::on_device::on_gpu;
use super::state::State;
use crate::gpu::Gpu;
use crate::program::Variant;
use crate::{DType, Device, Result, Session, Tensor, TensorView};

pub(super) struct Resident {
    dtype: DType,
    shape: Vec<usize>,
    /// A run borrows them.
    tensors: Option<Kept>,
}

impl Resident {
    /// Its type and shape, with no elements.
    pub fn outline(&self) -> TensorView<'_> {
        TensorView::of_numbers(TensorRef { dtype: self.dtype, shape: &self.shape, bytes: &[] })
    }

    pub fn download(&self) -> Result<Tensor> {
        let kept = self.tensors.as_ref().ok_or_else(|| error!(Internal, "a run has not given the state back"))?;
        let mut tensor = Tensor::scalar(false);
        kept.current.read(&mut tensor.0, &Limits::default()).map(|()| tensor)
    }
}

/// The tensors of all the state, while a run has them. On the CPU there are none.
#[derive(Default)]
pub(super) struct Lent(Vec<Kept>);

impl Lent {
    /// Moves the state to the device, where it is not there yet.
    pub fn borrow(states: &mut [State], device: Device) -> Result<Self> {
        if !is_gpu(device) {
            return Ok(Self::default());
        }
        for state in states.iter_mut().filter(|state| state.resident.is_none()) {
            let (gpu, dtype, shape) = (Gpu::open(device)?, state.current.dtype(), state.current.shape().to_vec());
            let next = (!state.has_room()).then(|| gpu.zeros(dtype, &shape)).transpose()?.map(|next| next.0);
            let current = gpu.upload(state.current.view())?.0;
            let tensors = Some(Kept { input: state.input, output: state.output, current, next });
            (state.resident, state.current) = (Some(Resident { dtype, shape, tensors }), Tensor::scalar(false));
        }
        Ok(Self(states.iter_mut().filter_map(|state| state.resident.as_mut()?.tensors.take()).collect()))
    }

    /// [`Runner::run`], with these tensors in their places.
    pub fn run(
        &mut self,
        runner: &mut dyn Runner,
        inputs: Inputs<'_, '_>,
        outputs: &mut [frit_ir::Tensor],
        limits: &Limits,
    ) -> Result<()> {
        match &mut self.0[..] {
            [] => runner.run(inputs, outputs, limits),
            kept => on_gpu(Some(runner))?.run_keeping(inputs, kept, outputs, limits),
        }
    }

    pub fn give_back(self, states: &mut [State]) {
        for (resident, kept) in states.iter_mut().filter_map(|state| state.resident.as_mut()).zip(self.0) {
            kept.current.shape().clone_into(&mut resident.shape);
            resident.tensors = Some(kept);
        }
    }
}

impl Session {
    /// The variant for ordinary inputs, if these are such and it should keep state on a GPU.
    pub(super) fn resident_variant(&mut self, count: usize, get: Getter<'_, '_>) -> Result<Option<Arc<Variant>>> {
        if self.states.is_empty() || !is_gpu(self.program().device()) {
            return Ok(None);
        }
        self.states.iter_mut().filter(|state| state.has_room()).try_for_each(State::pack)?;
        let is_ordinary = self.dispatcher.match_inputs(&Given { count, get, states: &self.states })?;
        Ok(self.program().general().filter(|_| is_ordinary).cloned())
    }
}

fn is_gpu(device: Device) -> bool {
    matches!(device, Device::Cuda(_) | Device::Wgpu(_))
}
