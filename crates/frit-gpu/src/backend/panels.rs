//! Repacks the quantized weights of linear layers into the panels that their kernels read.

use frit_compiler::{BufferId, Program};
use frit_ir::quant::{Panels, QuantFormat};
use frit_ir::{DType, Limits, Op, Result, Tensor, error};
use rustc_hash::FxHashMap;

use crate::kernels::{COLUMNS, Source};

/// How one matrix, or a stack of them, is repacked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Repacking {
    format: &'static QuantFormat,
    /// Those of all experts.
    panels: usize,
    /// Those of one.
    columns: usize,
    depth: usize,
}

/// Gives each such matrix a buffer of its own, since an embedding may read the same weights as they are stored.
pub fn separate(program: &mut Program) -> Result<FxHashMap<BufferId, Repacking>> {
    let mut repackings = FxHashMap::default();
    for step in &mut program.steps {
        let Op::Linear(settings) = &step.op else { continue };
        let positions = settings.operands(0..step.inputs.len())?.matrices;
        let sources =
            settings.operands(&step.inputs)?.matrices.into_iter().map(Source::new).collect::<Result<Vec<_>>>()?;
        let repacking = |Source { panels, columns, depth, .. }| {
            panels.map(|panels: Panels| Repacking { format: panels.format(), panels: panels.count, columns, depth })
        };
        let found: Vec<_> = sources.into_iter().map(repacking).collect();
        for (matrix, repacking) in
            positions.iter().zip(found).filter_map(|(matrix, repacking)| Some((matrix, repacking?)))
        {
            let (view, own) = (&mut step.inputs[matrix.weights], BufferId(program.buffers.len()));
            program.buffers.push(program.buffers[view.buffer.0].clone());
            view.buffer = own;
            repackings.insert(own, repacking);
        }
    }
    Ok(repackings)
}

impl Repacking {
    pub fn apply(self, blocks: &Tensor, limits: &Limits) -> Result<Tensor> {
        let layout = Panels::new(self.format, COLUMNS, self.panels, self.depth)
            .ok_or_else(|| error!(Internal, "weights have no panels"))?;
        let mut packed = Tensor::zeros(DType::U8, &[layout.bytes], limits)?;
        let (target, row) = (packed.bytes_mut()?, self.depth / self.format.block() * self.format.bytes());
        let panels = blocks.bytes().chunks(self.columns * row).flat_map(|expert| expert.chunks(COLUMNS * row));
        for (panel, rows) in panels.enumerate().take(self.panels) {
            layout
                .pack(rows, target.get_disjoint_mut(layout.parts(panel)).map_err(|cause| error!(Internal, "{cause}"))?);
        }
        Ok(packed)
    }
}
