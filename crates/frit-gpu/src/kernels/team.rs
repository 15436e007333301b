//! A team is the threads of a workgroup that reduce one row together, by shuffles or through shared memory.

use std::cell::RefCell;

use frit_ir::Dim;

use super::THREADS;
use super::context::Context;
use crate::lang::{Memory, Value, WARP};

/// Between two barriers, a thread reads the values of the members whose numbers differ from its own in this many bits.
const BITS_AT_ONCE: usize = 3;

/// So many neighboring threads read whole sectors. The smaller a team, the fewer shuffles each of its elements pays for.
const LEAST_NEIGHBORS: usize = 4;

/// Combines values between threads whose numbers differ only in some bits.
pub struct Exchange<'a, 'k> {
    cx: &'a Context<'k>,
    /// Each is one bit.
    masks: Vec<usize>,
    /// An array for each value that has gone through shared memory at once.
    boards: RefCell<Vec<Memory<'k>>>,
}

impl<'a, 'k> Exchange<'a, 'k> {
    /// Between `size` threads that are `spacing` apart. Both are powers of two.
    pub fn new(cx: &'a Context<'k>, size: usize, spacing: usize) -> Self {
        Self { cx, masks: (0..size.ilog2()).map(|bit| spacing << bit).collect(), boards: RefCell::default() }
    }

    /// Gives every member the same combination of all their values. The whole group must come here together.
    pub fn reduce_jointly(
        &self,
        mut values: Vec<Value<'k>>,
        combine: impl Fn(&[Value<'k>], &[Value<'k>]) -> Vec<Value<'k>>,
    ) -> Vec<Value<'k>> {
        let (k, subgroup) = (self.cx.k, self.cx.lowering.capabilities.subgroup);
        let shuffled = self.masks.partition_point(|&mask| mask < subgroup && k.threads().is_multiple_of(subgroup));
        for &mask in &self.masks[..shuffled] {
            values = combine(&values, &values.iter().map(|value| value.shuffle_xor(mask)).collect::<Vec<_>>());
        }
        for masks in self.masks[shuffled..].chunks(BITS_AT_ONCE) {
            let (boards, first) = (self.post(&values), k.thread() & !(masks.iter().sum::<usize>() as u32));
            let read =
                |member: usize| boards.iter().map(|board| board.get(first + member * masks[0])).collect::<Vec<_>>();
            values = (1..1 << masks.len()).fold(read(0), |values, member| combine(&values, &read(member)));
        }
        values
    }

    /// [`Exchange::reduce_jointly`] for values that have nothing to do with each other.
    pub fn reduce(
        &self,
        values: Vec<Value<'k>>,
        combine: impl Fn(Value<'k>, Value<'k>) -> Value<'k>,
    ) -> Vec<Value<'k>> {
        self.reduce_jointly(values, |own, other| own.iter().zip(other).map(|(&a, &b)| combine(a, b)).collect())
    }

    /// Sums each of a few items over neighboring members, and gives member `m` the total of item `m`. Their number is a power
    /// of two up to a warp, as the members' is at least.
    ///
    /// With each shuffle a thread hands half of its items to its partner, so there are about as many shuffles as items.
    pub fn scatter_sums(&self, mut items: Vec<Vec<Value<'k>>>) -> Vec<Value<'k>> {
        let (k, count) = (self.cx.k, items.len());
        let can_shuffle = self.cx.lowering.capabilities.subgroup >= WARP;
        if !can_shuffle {
            items = items.into_iter().map(|item| self.reduce(item, |a, b| a + b)).collect();
        }
        let (halving, others) = self.masks.split_at(count.ilog2() as usize);
        for &mask in halving {
            let is_even = (k.thread() & mask).eq(0);
            let join = |(&even, &odd): (&Value<'k>, &Value<'k>)| match can_shuffle {
                true => is_even.select(even, odd) + is_even.select(odd, even).shuffle_xor(mask),
                false => is_even.select(even, odd),
            };
            items = items.chunks(2).map(|pair| pair[0].iter().zip(&pair[1]).map(join).collect()).collect();
        }
        let rest = Self { masks: if can_shuffle { others.to_vec() } else { Vec::new() }, ..Self::new(self.cx, 1, 1) };
        rest.reduce(items.swap_remove(0), |a, b| a + b)
    }

    /// Shows each thread's values to the whole group, in an array for each.
    fn post(&self, values: &[Value<'k>]) -> Vec<Memory<'k>> {
        let (k, mut boards) = (self.cx.k, self.boards.borrow_mut());
        for (position, value) in values.iter().enumerate() {
            if boards.get(position).is_none_or(|board| board.dtype() != value.dtype()) {
                boards.insert(position, k.shared(value.dtype(), k.threads()));
            }
        }
        k.barrier();
        boards.iter().zip(values).for_each(|(board, &value)| board.set(k.thread(), value));
        k.barrier();
        boards[..values.len()].to_vec()
    }
}

/// How rows are shared out. Neighboring threads should read neighbors in memory.
#[derive(Clone, Copy)]
pub struct Teams {
    /// The threads for each row.
    pub size: usize,
    /// Whether neighboring threads are in one team, or else in neighboring teams.
    pub are_adjacent: bool,
}

impl Teams {
    /// Teams for `rows` rows of `steps` accesses each, on a device with this many SMs.
    pub fn new(rows: &Dim, steps: &Dim, are_adjacent: bool, multiprocessors: usize) -> Self {
        let (rows, length) = (rows.as_usize(), steps.as_usize().unwrap_or(256).max(1));
        let to_fill_the_device = rows.map_or(8, |rows| (2 * multiprocessors * THREADS).div_ceil(rows.max(1)));
        let (wanted, most) = match are_adjacent {
            true => (length.div_ceil(4).max(to_fill_the_device.max(LEAST_NEIGHBORS).min(length)), THREADS),
            false => (to_fill_the_device.min(length.div_ceil(4)), THREADS / rows.map_or(16, |rows| rows.clamp(1, 16))),
        };
        Self { size: wanted.min(1 << most.ilog2()).next_power_of_two(), are_adjacent }
    }

    /// The number of workgroups for `rows` rows.
    pub fn groups(self, rows: &Dim) -> Dim {
        rows.div_ceil(THREADS / self.size)
    }

    /// This thread's place, in a kernel of [`THREADS`] threads.
    pub fn join<'a, 'k>(self, cx: &'a Context<'k>, rows: &Dim) -> Team<'a, 'k> {
        let (k, teams) = (cx.k, THREADS / self.size);
        let (team, member, spacing) = match self.are_adjacent {
            true => (k.thread() / self.size, k.thread() % self.size, 1),
            false => (k.thread() % teams, k.thread() / teams, teams),
        };
        let row = k.group() * teams + team;
        let is_needed = cx.is_inside(row, rows, teams);
        Team { row: is_needed.select(row, 0), member, is_needed, exchange: Exchange::new(cx, self.size, spacing) }
    }
}

pub struct Team<'a, 'k> {
    /// A team beyond the last row goes through the motions on the first, since barriers wait for every thread.
    pub row: Value<'k>,
    pub member: Value<'k>,
    /// Whether it has a row of its own to write.
    pub is_needed: Value<'k>,
    pub exchange: Exchange<'a, 'k>,
}

impl<'k> Team<'_, 'k> {
    /// Whether this thread writes what there is one of for each row.
    pub fn is_leader(&self) -> Value<'k> {
        self.is_needed & self.member.eq(0)
    }
}
