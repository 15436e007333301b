//! The distinct rows of a matrix, by sorting.

use frit_ir::{CustomOp, DType, Limits, Result, Scalar, Tensor, byte_size};

/// Takes a matrix. Gives each distinct row's first position over its count, and which of them each row is.
pub struct DistinctRows {
    /// In rising order, or else in the order of their first positions.
    pub sorted: bool,
}

/// An integer that sorts as the element does. All NaNs are equal and come last, and the two zeros are equal.
fn sort_key(element: Scalar) -> u64 {
    const ZERO: u64 = 1 << 63;
    match element.dtype().is_float().then(|| element.to_f64()) {
        None if element.dtype().is_signed_integer() => ZERO.wrapping_add_signed(element.to_i128() as i64),
        None => element.bits(),
        Some(number) if number.is_nan() => u64::MAX,
        Some(number) if number < 0.0 => ZERO - number.abs().to_bits(),
        Some(number) => ZERO + number.abs().to_bits(),
    }
}

const PURPOSE: &str = "finding distinct elements";

impl DistinctRows {
    /// Which distinct row each row of `x` is, and how many there are.
    fn number_rows(&self, x: &Tensor, limits: &Limits) -> Result<(Vec<i64>, usize)> {
        let (rows, width) = (x.shape()[0], x.shape()[1]);
        limits.check_memory(byte_size(DType::I64, &[rows, width + 2])?, PURPOSE)?;
        let mut keys = limits.filled(0, x.count(), PURPOSE)?;
        keys.iter_mut().zip(x.scalars()).for_each(|(key, element)| *key = sort_key(element));
        let row = |at: usize| &keys[at * width..][..width];
        let mut order = limits.filled(0, rows, PURPOSE)?;
        order.iter_mut().enumerate().for_each(|(at, slot)| *slot = at);
        // A stable sort would allocate, and the order among equal rows does not matter.
        order.sort_unstable_by_key(|&at| row(at));
        limits.check_time()?;
        let (mut numbers, mut distinct) = (limits.filled(0i64, rows, PURPOSE)?, 0);
        for equal_rows in order.chunk_by(|&a, &b| row(a) == row(b)) {
            equal_rows.iter().for_each(|&at| numbers[at] = distinct as i64);
            distinct += 1;
        }
        if !self.sorted {
            let (renumbered, mut next) = (&mut order[..distinct], 0);
            renumbered.fill(usize::MAX);
            for number in &mut numbers {
                let new = &mut renumbered[*number as usize];
                if *new == usize::MAX {
                    (*new, next) = (next, next + 1);
                }
                *number = *new as i64;
            }
        }
        Ok((numbers, distinct))
    }
}

impl CustomOp for DistinctRows {
    fn name(&self) -> &str {
        "Unique"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (numbers, distinct) = self.number_rows(&inputs[0], limits)?;
        let mut summary = limits.holding(size_of_val(&numbers[..])).filled(0i64, 2 * distinct, PURPOSE)?;
        let (firsts, counts) = summary.split_at_mut(distinct);
        for (at, &number) in numbers.iter().enumerate().rev() {
            firsts[number as usize] = at as i64;
            counts[number as usize] += 1;
        }
        Ok(vec![Tensor::new(&[2, distinct], summary)?, Tensor::vector(numbers)])
    }
}
