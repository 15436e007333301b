//! Outputs that come back as inputs, such as a key/value cache.

use std::sync::Arc;

use frit_compiler::TensorRef;
use frit_ir::{Limits, ensure, error};

use super::dispatch::{Getter, Given};
#[cfg(feature = "gpu")]
use super::resident::Resident;
use crate::port::names;
use crate::program::{Outcome, Request, Variant};
use crate::{DType, Data, Device, Outputs, Port, Result, Session, Tensor, TensorView};

/// The least room that growing state is given.
const LEAST_ROOM: usize = 32;

pub(super) struct State {
    pub input: usize,
    pub name: String,
    pub output: usize,
    pub current: Tensor,
    /// Where the next value is written. The two change places after a run, so one that fails loses nothing.
    next: Tensor,
    /// If there is one, `current` has room to spare, and a run writes only past the part that is in use.
    room: Option<Room>,
    /// If there is one, it stands in for `current` and `next`.
    #[cfg(feature = "gpu")]
    pub resident: Option<Resident>,
}

struct Room {
    dtype: DType,
    axis: usize,
    /// The shape of the part in use, followed by the room along the axis and a zero.
    shape: Vec<usize>,
    /// The length along the axis after the run that is under way.
    grown: usize,
}

impl State {
    pub fn has_room(&self) -> bool {
        self.room.is_some()
    }

    /// What the run gets as its input.
    pub fn view(&self) -> TensorView<'_> {
        match &self.room {
            Some(Room { dtype, shape, .. }) => TensorView::of_numbers(TensorRef { dtype: *dtype, shape, bytes: &[] }),
            None => self.stored(),
        }
    }

    /// The value with any room to spare. One that is on a GPU shows only its type and shape.
    fn stored(&self) -> TensorView<'_> {
        #[cfg(feature = "gpu")]
        if let Some(resident) = &self.resident {
            return resident.outline();
        }
        self.current.view()
    }

    /// That value on the host.
    fn fetched(&self) -> Result<Tensor> {
        #[cfg(feature = "gpu")]
        if let Some(resident) = &self.resident {
            return resident.download();
        }
        Ok(self.current.clone())
    }

    /// Keeps this value, on the host.
    fn store(&mut self, value: Tensor, room: Option<Room>) {
        (self.current, self.room) = (value, room);
        #[cfg(feature = "gpu")]
        self.resident.take();
    }

    /// What the run writes its output into.
    pub fn destination(&mut self) -> &mut frit_ir::Tensor {
        if self.room.is_some() { &mut self.current.0 } else { &mut self.next.0 }
    }

    /// Takes the next value from outputs that were assembled apart.
    pub fn take_next(&mut self, outputs: &Outputs) -> Result<()> {
        self.next = outputs.get(outputs.ports[self.output].name())?.clone();
        Ok(())
    }

    pub fn advance(&mut self, outputs: &mut Outputs) {
        outputs.values[self.output] = Data::Absent;
        match &mut self.room {
            Some(room) => room.shape[room.axis] = room.grown,
            None => std::mem::swap(&mut self.current, &mut self.next),
        }
    }

    /// The value, with no room to spare.
    fn packed(&self) -> Result<Tensor> {
        match (self.fetched()?, &self.room) {
            (value, Some(room)) => resized(&value, room.axis, room.shape[room.axis], &Limits::default()),
            (value, None) => Ok(value),
        }
    }

    /// Gives up the room to spare, and comes to the host.
    pub fn pack(&mut self) -> Result<()> {
        self.packed().map(|value| self.store(value, None))
    }

    /// Makes room for `length` positions along `axis`. Doubling it keeps the copying linear overall.
    fn reserve(&mut self, axis: usize, length: usize, limits: &Limits) -> Result<()> {
        let capacity = length.max(LEAST_ROOM).checked_next_power_of_two().unwrap_or(length);
        let rank = self.stored().shape().len();
        if self.room.is_none() || self.stored().shape()[axis] != capacity {
            let shape = [&self.view().shape()[..rank], &[capacity, 0]].concat();
            let value = resized(&self.fetched()?, axis, capacity, limits)?;
            let room = Room { dtype: value.dtype(), axis, shape, grown: 0 };
            self.store(value, Some(room));
        }
        self.room.iter_mut().for_each(|room| room.grown = length);
        Ok(())
    }
}

/// A copy that is cut or extended to `length` along `axis`.
fn resized(tensor: &Tensor, axis: usize, length: usize, limits: &Limits) -> Result<Tensor> {
    let mut shape = tensor.shape().to_vec();
    let before = std::mem::replace(&mut shape[axis], length);
    let mut copy = frit_ir::Tensor::zeros(tensor.dtype(), &shape, limits)?;
    let step = shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
    let kept = before.min(length) * step;
    if kept > 0 {
        let rows = copy.bytes_mut()?.chunks_exact_mut(length * step).zip(tensor.bytes().chunks_exact(before * step));
        rows.for_each(|(to, from)| to[..kept].copy_from_slice(&from[..kept]));
    }
    Ok(Tensor(copy))
}

impl Session {
    /// Keeps `output` in the session, and feeds it to `input` in the next run. The first run gets `initial`.
    ///
    /// Where the output is the input with more rows, as a key/value cache is, a run writes only the new ones. On a GPU,
    /// state stays in the GPU's memory.
    ///
    /// Runs then neither take that input nor give that output. Calling this again for the same input starts afresh.
    ///
    /// # Errors
    /// When the model has no such tensors, `initial` does not fit the input, or the output already feeds another input.
    pub fn feed_back(&mut self, output: &str, input: &str, initial: Tensor) -> Result<()> {
        let model = self.program().model();
        let find = |ports: &[Port], name: &str, role: &str| {
            let position = ports.iter().position(|port| port.name() == name);
            position.ok_or_else(|| error!(Input, "the model has no {role} {name:?}; its {role}s are {}", names(ports)))
        };
        let (from, to) = (find(model.outputs(), output, "output")?, find(model.inputs(), input, "input")?);
        model.inputs()[to].check(initial.view())?;
        let port = &model.outputs()[from];
        let fits = !port.is_sequence() && port.dtype().is_none_or(|dtype| dtype == initial.dtype());
        ensure!(fits, Input, "output {port} can't feed input {}", model.inputs()[to]);
        let taken = self.states.iter().any(|state| state.output == from && state.input != to);
        ensure!(!taken, Input, "output {output:?} already feeds another input");
        self.states.retain(|state| state.input != to);
        self.states.push(State {
            input: to,
            name: input.to_owned(),
            output: from,
            current: initial,
            next: Tensor::scalar(false),
            room: None,
            #[cfg(feature = "gpu")]
            resident: None,
        });
        self.growing = None;
        Ok(())
    }

    /// What the next run will get for an input that is [fed back](Session::feed_back).
    ///
    /// # Errors
    /// When no output feeds that input.
    pub fn state(&self, input: &str) -> Result<Tensor> {
        let state = self.states.iter().find(|state| state.name == input);
        state.ok_or_else(|| error!(Input, "no output is fed back to {input:?}"))?.packed()
    }

    /// Readies the state that can grow in place for a run on these inputs, and gives the variant that grows it.
    pub(super) fn make_room(&mut self, count: usize, get: Getter<'_, '_>) -> Result<Option<Arc<Variant>>> {
        let Some(variant) = self.growing_variant()? else { return Ok(None) };
        let given = Given { count, get, states: &self.states };
        if !self.dispatcher.match_inputs(&given)? {
            return Ok(None);
        }
        self.sizes.clear();
        for (position, ty) in variant.inputs.iter().enumerate() {
            self.sizes.learn(&ty.shape, self.dispatcher.ordinary(&given, position).shape)?;
        }
        for state in &mut self.states {
            if let Some(appended) = variant.appended.iter().find(|appended| appended.input == state.input) {
                let Ok(length) = self.sizes.length(&appended.length) else { return Ok(None) };
                // With inputs that disagree, the length may even come out shorter than the state.
                if length < state.view().shape()[appended.axis] {
                    return Ok(None);
                }
                state.reserve(appended.axis, length, &self.limits)?;
            }
        }
        Ok(Some(variant))
    }

    fn growing_variant(&mut self) -> Result<Option<Arc<Variant>>> {
        let program = &self.dispatcher.program;
        if self.growing.is_none()
            && !self.states.is_empty()
            && program.device() != Device::Reference
            && program.general().is_some()
        {
            let mut fed_back: Vec<_> = self.states.iter().map(|state| (state.input, state.output)).collect();
            fed_back.sort_unstable();
            self.growing = Some(match program.variant(&Request { fed_back, ..Request::default() }, &self.limits)? {
                Outcome::Ready(variant) if !variant.appended.is_empty() => Some(variant),
                _ => None,
            });
            self.states.iter_mut().try_for_each(State::pack)?;
        }
        Ok(self.growing.clone().flatten())
    }
}
