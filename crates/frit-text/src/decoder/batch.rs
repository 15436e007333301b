//! Which tokens a pass works on, and what it remembers of earlier ones.

use frit::decoder::PAGE;
use frit::{DType, Dim, Graph, Result, Value};

/// What a step is told of each token: its id, position, length, slot, start, end and seat.
pub(crate) const FIELDS: usize = 7;

/// A tensor that a session feeds back, from the output `next_{name}` to the input `name`.
pub(crate) struct State {
    pub name: String,
    pub dtype: DType,
    /// Its axes after the first.
    pub shape: Vec<usize>,
    /// Whether the first counts pages, or else seats.
    pub is_paged: bool,
}

/// The tokens of some sequences, packed along one axis. All are `i32`, with a row for each token unless they say otherwise.
pub(crate) struct Batch {
    pub ids: Value,
    pub positions: Value,
    /// The length of the token's sequence.
    pub lengths: Value,
    pub slots: Value,
    /// The pages of all sequences, which number their keys.
    pub table: Value,
    /// The first key of the token's sequence, and the key after its own.
    pub starts: Value,
    pub ends: Value,
    pub recurrence: Option<Recurrence>,
    /// None, if the pass remembers nothing.
    pub states: Option<Vec<State>>,
}

/// What layers need that keep a state of fixed size. Each sequence has a *seat* in such a state. Seat 0 is nobody's.
#[derive(Clone, Copy)]
pub(crate) struct Recurrence {
    pub seats: Value,
    /// `[tokens, taps]`: the rows that a convolution reads, among its state's and then the tokens'.
    pub history: Value,
    /// `[seats, taps - 1]`: which of those rows are its next state.
    pub carry: Value,
}

impl Batch {
    /// From the inputs `tokens`, whose rows are the [`FIELDS`], and `table`. A recurrent model has `history` and `carry` too.
    pub fn of_inputs(g: &mut Graph, taps: Option<usize>) -> Result<Self> {
        let count = Dim::from("tokens");
        // One copy to a GPU takes as long for all of them as for one.
        let (tokens, mut fields) = (g.input("tokens", DType::I32, [FIELDS.into(), count.clone()])?, Vec::new());
        for field in 0..FIELDS {
            fields.push(g.slice(tokens, 0, field, 1).and_then(|row| g.squeeze(row, &[0]))?);
        }
        let [ids, positions, lengths, slots, starts, ends, seats] = std::array::from_fn(|field| fields[field]);
        let table = g.input("table", DType::I32, ["table".into()])?;
        let recurrence = |taps: usize| -> Result<_> {
            let history = g.input("history", DType::I32, [count, taps.into()])?;
            Ok(Recurrence { seats, history, carry: g.input("carry", DType::I32, ["seats".into(), (taps - 1).into()])? })
        };
        let recurrence = taps.map(recurrence).transpose()?;
        Ok(Self { ids, positions, lengths, slots, table, starts, ends, recurrence, states: Some(Vec::new()) })
    }

    /// One whole sequence.
    pub fn of_sequence(g: &mut Graph, ids: Value, taps: Option<usize>) -> Result<Self> {
        let count = g.length(ids, 0)?;
        let iota = |g: &mut Graph, length: Dim| g.iota(length).and_then(|numbers| g.cast(numbers, DType::I32));
        let (positions, table) = (iota(g, count.clone())?, iota(g, count.div_ceil(PAGE))?);
        let (zeros, ends) = (g.fill(0i32, [count.clone()])?, g.affine(positions, 1.0, 1.0)?);
        let lengths = g.dim_value(count.clone()).and_then(|length| g.broadcast(length, [count]))?;
        let recurrence = |taps: usize| -> Result<_> {
            let (column, lags) = (g.unsqueeze(positions, 1)?, iota(g, taps.into())?);
            let history = g.add(column, lags)?;
            Ok(Recurrence { seats: zeros, history, carry: g.fill(0i32, [Dim::ONE, (taps - 1).into()])? })
        };
        let recurrence = taps.map(recurrence).transpose()?;
        Ok(Self { ids, positions, lengths, slots: positions, table, starts: zeros, ends, recurrence, states: None })
    }

    /// The state as a pass finds it, and the name to [keep](Batch::keep) it under.
    pub fn recall(&mut self, g: &mut Graph, dtype: DType, shape: &[usize], is_paged: bool) -> Result<(Value, String)> {
        let with_first =
            |first: Dim| Vec::from_iter([first].into_iter().chain(shape.iter().map(|&length| length.into())));
        let Some(states) = &mut self.states else {
            let first = if is_paged { g.length(self.table, 0)? } else { Dim::ONE };
            let zeros = g.fill(0f32, with_first(first))?;
            return Ok((g.cast(zeros, dtype)?, String::new()));
        };
        let name = format!("state_{}", states.len());
        states.push(State { name: name.clone(), dtype, shape: shape.to_vec(), is_paged });
        Ok((g.input(&name, dtype, with_first(if is_paged { "pages" } else { "seats" }.into()))?, name))
    }

    pub fn keep(&self, g: &mut Graph, name: &str, next: Value) -> Result<()> {
        self.states.iter().try_for_each(|_| g.output(&format!("next_{name}"), next))
    }
}
