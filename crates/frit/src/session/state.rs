//! Outputs that come back as inputs, such as a key/value cache.

use frit_ir::{ensure, error};

use crate::port::names;
use crate::{Data, Outputs, Port, Result, Session, Tensor};

pub(super) struct State {
    pub input: usize,
    pub name: String,
    pub output: usize,
    pub current: Tensor,
    /// Where the next value is written. The two change places after a run, so one that fails loses nothing.
    pub next: Tensor,
}

impl State {
    /// Takes the next value from outputs that were assembled apart.
    pub fn take_next(&mut self, outputs: &Outputs) -> Result<()> {
        self.next = outputs.get(outputs.ports[self.output].name())?.clone();
        Ok(())
    }

    pub fn advance(&mut self, outputs: &mut Outputs) {
        outputs.values[self.output] = Data::Absent;
        std::mem::swap(&mut self.current, &mut self.next);
    }
}

impl Session {
    /// Keeps `output` in the session, and feeds it to `input` in the next run. The first run gets `initial`.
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
        });
        Ok(())
    }

    /// What the next run will get for an input that is [fed back](Session::feed_back).
    ///
    /// # Errors
    /// When no output feeds that input.
    pub fn state(&self, input: &str) -> Result<Tensor> {
        let state = self.states.iter().find(|state| state.name == input);
        state.map(|state| state.current.clone()).ok_or_else(|| error!(Input, "no output is fed back to {input:?}"))
    }
}
