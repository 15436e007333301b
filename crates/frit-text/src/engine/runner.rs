//! Runs the graph of a step.

use std::borrow::Cow;

use frit::decoder::PAGE;
use frit::{Device, Outputs, Result, Session, Tensor, TensorView};

use super::request::Request;
use super::sampler::{Need, Scored};
use crate::LanguageModel;
use crate::decoder::FIELDS;

/// Each sequence starts at a multiple of this many pages in the table. Attention then sums its keys in the same order
/// whatever else is in the batch.
const TABLE_ALIGNMENT: usize = 8;

/// What a step gives for one sequence.
pub(super) enum Row<'a> {
    Best(Scored),
    /// The best first, and the mass of all.
    Candidates(Vec<Scored>, f64),
    All(&'a [f32]),
}

/// The inputs that the decoder's `Batch` describes.
#[derive(Default)]
struct Inputs {
    by_token: [Vec<i32>; FIELDS],
    table: Vec<i32>,
    history: Vec<i32>,
    carry: Vec<i32>,
}

impl Inputs {
    fn push(&mut self, fields: [usize; FIELDS]) {
        self.by_token.iter_mut().zip(fields).for_each(|(column, field)| column.push(field as i32));
    }

    /// Adds the next `count` tokens of a request, for convolutions with this many taps and a state of so many seats.
    fn add(&mut self, Request { tokens, held, .. }: &Request, count: usize, taps: usize, seats: usize) {
        let (start, first_row, lags) = (self.table.len() * PAGE, seats * (taps - 1) + self.by_token[0].len(), taps - 1);
        self.table.extend(held.pages.iter().map(|&page| page as i32));
        self.table.resize(self.table.len().next_multiple_of(TABLE_ALIGNMENT), 0);
        // The state's rows and then the new tokens', in their order. A new sequence reads the zeros of seat 0.
        let seat_before = if held.length == 0 { 0 } else { held.seat };
        let row = |at: usize| (if at < lags { seat_before * lags + at } else { first_row + at - lags }) as i32;
        for (at, position) in (held.length..held.length + count).enumerate() {
            let slot = held.pages[position / PAGE] as usize * PAGE + position % PAGE;
            self.push([
                tokens[position] as usize,
                position,
                tokens.len(),
                slot,
                start,
                start + position + 1,
                held.seat,
            ]);
            self.history.extend((at..at + taps).map(row));
        }
        self.carry.iter_mut().skip(held.seat * lags).zip(count..count + lags).for_each(|(next, at)| *next = row(at));
    }
}

pub(super) struct Runner {
    model: LanguageModel,
    session: Session,
    /// The pages and the seats of the session's state.
    capacity: [usize; 2],
    outputs: Outputs,
}

impl Runner {
    pub fn new(model: &LanguageModel) -> Self {
        Self { model: model.clone(), session: model.program().session(), capacity: [0; 2], outputs: Outputs::default() }
    }

    /// Layer by layer, so that the cache is never held twice.
    fn grow(&mut self, capacity: [usize; 2]) -> Result<()> {
        for state in &self.model.layout().states {
            let axis = usize::from(!state.is_paged);
            if capacity[axis] != self.capacity[axis] {
                let mut grown = Tensor::zeros(state.dtype, &[&[capacity[axis]], &state.shape[..]].concat())?;
                if self.capacity[axis] > 0 {
                    let old = self.session.state(&state.name)?;
                    grown.bytes_mut()?[..old.bytes().len()].copy_from_slice(old.bytes());
                }
                self.session.feed_back(&format!("next_{}", state.name), &state.name, grown)?;
            }
        }
        self.capacity = capacity;
        Ok(())
    }

    /// A GPU records its launches for each set of sizes, so it gets few.
    fn padded(&self, tokens: usize) -> usize {
        match self.model.program().device() {
            Device::Cuda(_) | Device::Wgpu(_) => crate::bucket(tokens),
            _ => tokens,
        }
    }

    /// Runs the next tokens of some requests, which come in the order of their needs.
    ///
    /// Calls `take` with the row of each that has no more, in their order.
    pub fn run(
        &mut self,
        capacity: [usize; 2],
        batch: &mut [(&mut Request, usize)],
        mut take: impl FnMut(usize, &mut Request, Row<'_>),
    ) -> Result<()> {
        if capacity != self.capacity {
            self.grow(capacity)?;
        }
        let (layout, seats) = (self.model.layout(), capacity[1]);
        let taps = layout.taps.unwrap_or(1);
        let mut inputs = Inputs { carry: (0..(seats * (taps - 1)) as i32).collect(), ..Inputs::default() };
        let (mut wanted, mut temperatures, mut unfiltered) = (Vec::new(), Vec::new(), 0);
        for (request, count) in batch.iter() {
            inputs.add(request, *count, taps, seats);
            if request.pending() == *count {
                wanted.push(inputs.by_token[0].len() as i32 - 1);
                temperatures.extend((request.need() == Need::Candidates).then_some(request.sampler.temperature));
                unfiltered += usize::from(request.need() == Need::All);
            }
        }
        // Spare rows go first, since those that need more than their best token are counted from the end.
        let spare = if wanted.is_empty() { 0 } else { self.padded(wanted.len()) - wanted.len() };
        wanted.splice(..0, vec![0; spare]);
        let tokens = self.padded(inputs.by_token[0].len());
        (inputs.by_token[0].len()..tokens).for_each(|at| inputs.push([0, 0, 0, at % PAGE, 0, 0, 0]));
        inputs.history.resize(tokens * taps, 0);
        inputs.table.resize(inputs.table.len().next_power_of_two(), 0);

        let (lengths, fields) = ([[inputs.table.len()], [wanted.len()]], inputs.by_token.concat());
        let shapes = [[temperatures.len(), 1], [unfiltered, 0], [tokens, taps], [seats, taps - 1], [FIELDS, tokens]];
        let mut named = vec![
            ("tokens", TensorView::new(&shapes[4], &fields)?),
            ("table", TensorView::new(&lengths[0], &inputs.table)?),
            ("wanted", TensorView::new(&lengths[1], &wanted)?),
            ("temperatures", TensorView::new(&shapes[0], &temperatures)?),
            ("unfiltered", TensorView::new::<i32>(&shapes[1], &[])?),
        ];
        if layout.taps.is_some() {
            named.push(("history", TensorView::new(&shapes[2], &inputs.history)?));
            named.push(("carry", TensorView::new(&shapes[3], &inputs.carry)?));
        }
        self.session.run_into(named, &mut self.outputs)?;

        let floats = |name| -> Result<Cow<'_, [f32]>> { self.outputs.get(name)?.values() };
        let (best, candidates, logits, count) =
            (floats("best")?, floats("candidates")?, floats("logits")?, layout.candidates);
        let best = best.chunks_exact(2).skip(spare).map(|row| Row::Best((row[0] as u32, row[1])));
        let candidates = candidates.chunks_exact(2 * count + 1).map(|row| {
            Row::Candidates((0..count).map(|at| (row[at] as u32, row[count + at])).collect(), row[2 * count].into())
        });
        let mut rows = best.chain(candidates).chain(logits.chunks_exact(layout.vocabulary).map(Row::All));
        for (position, (request, count)) in batch.iter_mut().enumerate() {
            request.held.length += *count;
            if request.pending() == 0 {
                take(position, request, rows.next().ok_or_else(|| error!(Internal, "a step gave too few rows"))?);
            }
        }
        Ok(())
    }
}
