//! Linear layers whose weights stay in their format in the device's memory.

mod bulk;
mod few_rows;
mod many_rows;
mod stream;
mod tensor_cores;
mod weights;

use frit_compiler::View;
use frit_ir::{DType, Dim, Linear, LinearOperands, Result, ensure};

use super::Lowering;
pub use weights::{COLUMNS, Source};

struct Layer<'a> {
    settings: &'a Linear,
    x: &'a View,
    sources: Vec<Source<'a>>,
    gain: Option<&'a View>,
    experts: Option<&'a View>,
}

impl<'a> Layer<'a> {
    fn rows(&self) -> &Dim {
        &self.x.shape[0]
    }

    /// The matrices that give each of the result's columns: both of a gate, or else one.
    fn matrices(&self) -> usize {
        if self.settings.gate.is_some() { 2 } else { 1 }
    }

    /// Those of each run of columns.
    fn passes(&self) -> impl Iterator<Item = &[Source<'a>]> {
        self.sources.chunks(self.matrices())
    }

    fn name(&self) -> String {
        let mut names: Vec<_> = self.sources.iter().map(Source::name).collect();
        names.dedup();
        names.join(" and ")
    }
}

pub fn linear(l: &mut Lowering<'_>, settings: &Linear) -> Result<()> {
    let LinearOperands { x, matrices, gain, experts } = settings.operands(&l.step.inputs)?;
    ensure!(x.dtype == DType::F32, Unsupported, "there is no GPU kernel for a linear layer in {}", x.dtype);
    let layer =
        Layer { settings, x, sources: matrices.into_iter().map(Source::new).collect::<Result<_>>()?, gain, experts };
    layer.sources.iter().try_for_each(|source| source.check(l))?;
    if experts.is_some() {
        return few_rows::lower(l, &layer);
    }
    // Up to this many rows, reading the weights again for each few costs less than what the GEMM needs first.
    let is_direct =
        layer.sources.iter().all(|source| !source.is_quantized() && Some(l.storage(source.view())) == l.matrix_type());
    let most = few_rows::MOST_ROWS * if is_direct { 1 } else { 4 };
    l.choose(
        layer.rows(),
        most,
        |l, are_few| if are_few { few_rows::lower(l, &layer) } else { many_rows::lower(l, &layer) },
    )
}
