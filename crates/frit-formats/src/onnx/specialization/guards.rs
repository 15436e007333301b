//! Guards and specialization: finds out which assumption a run broke, and gives up only that one.

use frit_ir::{Check, Dim, Error, ErrorKind, Graph, Relation, Result, Sizes, Symbol, Tensor, ensure};

use super::guesses::Guess;
use super::{Needs, Specialization};
use crate::onnx::{Imported, OnnxModel, OnnxValue};

/// An axis of a graph's input whose length is a symbol.
#[derive(Clone, Debug)]
pub(in crate::onnx) struct OpenAxis {
    pub symbol: Symbol,
    /// The position of the input.
    pub input: usize,
    /// Its name, and the number of the axis.
    pub place: (String, usize),
}

/// What an imported graph assumes, as the importer spelled it.
#[derive(Clone, Debug, Default)]
pub(in crate::onnx) struct Guards {
    axes: Vec<OpenAxis>,
    /// Those that every run tests.
    checks: Vec<Check>,
    /// Those inside branches and loops.
    nested: Vec<Check>,
    guesses: Vec<Guess>,
}

impl Needs {
    /// Asks for the lengths of the inputs that `dim` mentions and `wanted` accepts, and says whether there are any.
    pub(in crate::onnx) fn add_lengths(
        &mut self,
        axes: &[OpenAxis],
        dim: &Dim,
        wanted: &dyn Fn(&Symbol) -> bool,
    ) -> bool {
        let found = axes.iter().filter(|axis| wanted(&axis.symbol) && dim.any_symbol(|symbol| *symbol == axis.symbol));
        self.lengths.extend(found.clone().map(|axis| axis.place.clone()));
        found.count() > 0
    }
}

impl Guards {
    pub fn new(graph: &Graph, axes: Vec<OpenAxis>, guesses: Vec<Guess>) -> Self {
        let (mut nested, mut pending) = (Vec::new(), vec![graph]);
        while let Some(outer) = pending.pop() {
            for inner in outer.nodes().flat_map(|node| node.op.subgraphs()) {
                nested.extend_from_slice(inner.checks());
                pending.push(inner);
            }
        }
        Self { axes, checks: graph.checks().to_vec(), nested, guesses }
    }

    /// Adds to `needs` the least that mends the guard for which a run on `inputs` ended in `error`, if there is one.
    fn blame(&self, inputs: &[Tensor], error: &Error, needs: &mut Needs) {
        let mut sizes = Sizes::default();
        for OpenAxis { symbol, input, place } in &self.axes {
            let length = inputs[*input].shape()[place.1] as i64;
            if sizes.get(symbol).is_some_and(|other| other != length) {
                needs.separate_axes = true;
                return;
            }
            sizes.set(symbol, length);
        }
        // The compiler moves some checks into the inputs' types, so the error alone may not name the first.
        let broken: Vec<_> =
            self.checks.iter().filter(|check| check.is_ready(&sizes) && check.test(&sizes).is_err()).collect();
        let (check, found) = match broken.first() {
            Some(&check) => (check, sizes.value(&check.left).ok()),
            None => match self.checks.iter().chain(&self.nested).find(|check| check.value_in(error).is_some()) {
                Some(check) => (check, check.value_in(error)),
                None => return,
            },
        };
        let mut pin = |dim: &Dim, wanted: &dyn Fn(&Symbol) -> bool| needs.add_lengths(&self.axes, dim, wanted);
        let is_tiny = |symbol: &Symbol| sizes.get(symbol).is_some_and(|length| length <= 1);

        if let Some(guess) = self.guesses.iter().find(|guess| std::ptr::eq(&*guess.guard.message, &*check.message)) {
            // A branch for a length of 0 or 1 is likely to rely on that length.
            if check.left.any_symbol(|symbol| !is_tiny(symbol)) || !pin(&check.left, &is_tiny) {
                needs.outcomes.extend(found.map(|outcome| (guess.site, outcome)));
            }
            return;
        }
        // A length of 1 broadcasts once the importer sees that it is one.
        let mut pin_ones = |check: &Check| {
            let is_one = |side: &&Dim| check.relation == Relation::Equal && sizes.value(side).is_ok_and(|n| n == 1);
            [&check.left, &check.right].into_iter().find(is_one).is_some_and(|side| pin(side, &|_| true))
        };
        if pin_ones(check) {
            broken.iter().skip(1).for_each(|check| _ = pin_ones(check));
        } else if !check.is_ready(&sizes) {
            needs.is_cautious = true;
        } else if !(pin(&check.left, &is_tiny) | pin(&check.right, &is_tiny)) {
            pin(&check.left, &|_| true);
            pin(&check.right, &|_| true);
        }
    }
}

/// The search for the most general specialization of a model that serves one run.
///
/// Import with [`Search::pins`] and run, until that works or the search gives an error.
#[derive(Debug)]
pub struct Search<'a> {
    model: &'a OnnxModel,
    inputs: &'a [(&'a str, &'a OnnxValue)],
    needs: Needs,
    pins: Specialization,
    failed: Vec<Specialization>,
}

impl OnnxModel {
    /// Starts a search that pins only what the file leaves open. The inputs' names, types and declared lengths are checked.
    pub fn search<'a>(&'a self, inputs: &'a [(&'a str, &'a OnnxValue)]) -> Result<Search<'a>> {
        let needs = Needs::default();
        Ok(Search { pins: self.pins(&needs, inputs)?, model: self, inputs, needs, failed: Vec::new() })
    }
}

impl Search<'_> {
    /// What to import with next.
    pub fn pins(&self) -> &Specialization {
        &self.pins
    }

    /// Why those are pinned.
    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// Goes on after an import asked for `more`.
    pub fn meet(&mut self, more: &Needs) -> Result<()> {
        ensure!(self.needs.merge(more), Internal, "the importer needs nothing new, but gives no graph");
        self.pins = self.model.pins(&self.needs, self.inputs)?;
        Ok(())
    }

    /// Goes on after an import, or a run of what it gave, ended in `error`. That is returned if no assumption is left.
    pub fn recover(&mut self, imported: Option<&Imported>, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Shape {
            return Err(error);
        }
        self.failed.push(self.pins.clone());
        if let Some(imported) = imported {
            imported.guards.blame(&imported.flatten_inputs(self.inputs)?, &error, &mut self.needs);
        }
        loop {
            self.pins = self.model.pins(&self.needs, self.inputs)?;
            if !self.failed.contains(&self.pins) {
                return Ok(());
            }
            if !self.needs.escalate() {
                return Err(error);
            }
        }
    }
}
