//! Finds numbers or strings in a table of keys.

use frit_ir::{CustomOp, DType, Limits, Result, Scalar, Tensor, ensure};
use rustc_hash::FxHashMap;

use super::collect;

enum Table {
    Numbers(FxHashMap<i128, i64>),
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

impl Lookup {
    /// A hash table of `keys`.
    pub fn new(keys: &Tensor, refuses_unknown: bool) -> Result<Self> {
        let table = match keys.dtype() {
            DType::String => Table::Strings(keys.strings()?.map(Box::from).zip(0..).collect()),
            _ => Table::Numbers(keys.scalars().map(key).zip(0..).collect()),
        };
        Ok(Self { table, count: keys.count() as i64, refuses_unknown })
    }

    fn settle(&self, found: Option<&i64>, element: std::fmt::Arguments) -> Result<i64> {
        let count = self.count;
        let is_allowed = found.is_some() || !self.refuses_unknown;
        ensure!(is_allowed, Input, "the category {element} is not one of the {count} that the model knows");
        Ok(found.copied().unwrap_or(count))
    }
}

impl CustomOp for Lookup {
    fn name(&self) -> &str {
        "Lookup"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let x = &inputs[0];
        Ok(vec![match &self.table {
            // Labels are nearly always these, and are worth a loop that knows their type.
            Table::Numbers(table) if x.dtype() == DType::I64 && !self.refuses_unknown => {
                let mut positions = Tensor::zeros(DType::I64, x.shape(), limits)?;
                for (position, &label) in
                    positions.bytes_mut()?.as_chunks_mut().0.iter_mut().zip(x.bytes().as_chunks().0)
                {
                    *position = table.get(&i64::from_le_bytes(label).into()).unwrap_or(&self.count).to_le_bytes();
                }
                positions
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
