//! Finds numbers or strings in a table of keys.

use frit_ir::{CustomOp, DType, Limits, Result, Scalar, Tensor, ensure};
use rustc_hash::FxHashMap;

use super::collect;

/// A dense table has at most this many entries for each key.
const SPARSEST: usize = 8;

enum Table {
    Numbers(FxHashMap<i128, i64>),
    /// For labels that lie close together: the position of each `i64` from `first` on, or else the number of keys.
    Dense {
        first: i64,
        positions: Vec<i64>,
    },
    Strings(FxHashMap<Box<str>, i64>),
}

/// Takes a tensor of the keys' type, and gives the `i64` position of each element among them.
///
/// A key that repeats has its last position. What is no key gives the number of keys, or else an error.
pub struct Lookup {
    table: Table,
    count: i64,
    refuses_unknown: bool,
}

/// The two zeros are one key, and so are all NaNs.
fn key(number: Scalar) -> i128 {
    match number.dtype().is_float().then(|| number.to_f64()) {
        None => number.to_i128(),
        Some(number) if number.is_nan() => -1,
        Some(number) => (number + 0.0).to_bits().into(),
    }
}

impl Table {
    fn dense(keys: &Tensor) -> Option<Self> {
        let keys = keys.values::<i64>().ok()?;
        let (first, last) = (*keys.iter().min()?, *keys.iter().max()?);
        let span = usize::try_from(last.abs_diff(first)).ok().filter(|&span| span < SPARSEST * keys.len())?;
        let mut positions = vec![keys.len() as i64; span + 1];
        keys.iter().zip(0..).for_each(|(key, position)| positions[key.abs_diff(first) as usize] = position);
        Some(Self::Dense { first, positions })
    }
}

impl Lookup {
    /// A table of `keys`.
    pub fn new(keys: &Tensor, refuses_unknown: bool) -> Result<Self> {
        let table = match keys.dtype() {
            DType::String => Table::Strings(keys.strings()?.map(Box::from).zip(0..).collect()),
            _ => Table::dense(keys).unwrap_or_else(|| Table::Numbers(keys.scalars().map(key).zip(0..).collect())),
        };
        Ok(Self { table, count: keys.count() as i64, refuses_unknown })
    }

    fn settle(&self, found: Option<&i64>, element: std::fmt::Arguments) -> Result<i64> {
        let count = self.count;
        let is_allowed = found.is_some() || !self.refuses_unknown;
        ensure!(is_allowed, Input, "the category {element} is not one of the {count} that the model knows");
        Ok(found.copied().unwrap_or(count))
    }

    /// Labels are nearly always `i64`s, and are worth a loop that knows their type.
    fn of_labels<'a>(&self, x: &Tensor, limits: &Limits, find: impl Fn(i64) -> Option<&'a i64>) -> Result<Tensor> {
        let mut positions = Tensor::zeros(DType::I64, x.shape(), limits)?;
        for (position, &label) in positions.bytes_mut()?.as_chunks_mut().0.iter_mut().zip(x.values::<i64>()?.iter()) {
            let found = find(label).map_or_else(|| self.settle(None, format_args!("{label}")), |&found| Ok(found))?;
            *position = found.to_le_bytes();
        }
        Ok(positions)
    }
}

impl CustomOp for Lookup {
    fn name(&self) -> &str {
        "Lookup"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let x = &inputs[0];
        Ok(vec![match &self.table {
            Table::Dense { first, positions } => self.of_labels(x, limits, |label| {
                positions.get(usize::try_from(label.checked_sub(*first)?).ok()?).filter(|&&at| at < self.count)
            })?,
            Table::Numbers(table) if x.dtype() == DType::I64 => {
                self.of_labels(x, limits, |label| table.get(&label.into()))?
            }
            Table::Numbers(table) => {
                let find = |number| self.settle(table.get(&key(number)), format_args!("{number}"));
                collect(x.shape(), limits, x.scalars().map(find))?
            }
            Table::Strings(table) => {
                let find = |text: &str| self.settle(table.get(text), format_args!("{:?}", super::text::excerpt(text)));
                collect(x.shape(), limits, x.strings()?.map(find))?
            }
        }])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn close_and_far_labels_are_found_alike() {
        for far in [6, i64::MAX] {
            let (keys, limits) = (Tensor::vector(vec![-2, far, 3, -2]), &Limits::default());
            let labels = [Tensor::vector(vec![3, -2, far, 0, -3, 7, i64::MIN])];
            let found = Lookup::new(&keys, false).unwrap().run(&labels, limits).unwrap();
            assert_eq!(*found[0].values::<i64>().unwrap(), [2, 3, 1, 4, 4, 4, 4]);
            let error = Lookup::new(&keys, true).unwrap().run(&labels, limits).unwrap_err();
            assert!(error.to_string().contains("category 0 is not one of the 4"), "{error}");
        }
    }
}
