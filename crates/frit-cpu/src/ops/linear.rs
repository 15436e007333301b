//! Linear layers whose weights stay in their format.

use std::sync::Arc;

use frit_compiler::{Program, Step, View};
use frit_ir::{DType, Dim, Encoding, Linear, Matrix, Result};
use frit_simd::gemm::{Gemm, Rhs};
use frit_simd::linear::{LinearKernel, Paneling, QuantizedPanels, QuantizedPlan, Weights};
use frit_simd::prepack::{MatrixSource, PackedMatrix};
use frit_simd::{Buffer, Kernel, OutOfMemory};

use super::{Bound, Prepared, quantized, storage_of};
use crate::weights::{Elements, Loader};
use crate::{Machine, out_of_memory};

/// Matrices in panels.
struct Paneled(Linear, Vec<Weights>);

/// One matrix of floats, for the GEMM driver.
struct Floats(Arc<PackedMatrix>);

/// Whether the layer's weights always go into panels, whose kernel takes several matrices, a gate and a norm.
pub fn fuses(settings: &Linear) -> bool {
    settings.matrices.iter().all(|encoding| match encoding {
        Encoding::Floats => settings.has_experts,
        Encoding::Blocks(format) => !format.is_bare(),
        Encoding::Grid(_) => false,
    })
}

pub fn prepare(
    program: &Program,
    step: &Step,
    settings: &Linear,
    loader: &mut Loader<'_>,
) -> Result<Option<Box<dyn Prepared>>> {
    let operands = settings.operands(&step.inputs)?;
    let (DType::F32, Some(depth)) = (operands.x.dtype, operands.x.shape[1].as_usize()) else { return Ok(None) };
    if settings.is_plain() && settings.matrices[0] == Encoding::Floats {
        return prepare_floats(program, &step.inputs[1], loader);
    }
    let pack = |matrix| pack(program, settings, matrix, depth, loader);
    match (operands.matrices.iter().map(pack).collect::<Result<_>>()?, settings.matrices[0].format()) {
        (Some(matrices), _) => Ok(Some(Box::new(Paneled(settings.clone(), matrices)))),
        (None, Some(format)) if settings.is_plain() => quantized::prepare_matmul(program, step, format, loader),
        (None, _) => Ok(None),
    }
}

fn prepare_floats(program: &Program, view: &View, loader: &mut Loader<'_>) -> Result<Option<Box<dyn Prepared>>> {
    let Machine { isa, pool, allows_bf16, .. } = loader.machine;
    let pack = if allows_bf16 { PackedMatrix::rounded } else { PackedMatrix::compact };
    let packed = loader.pack(program, &view.transpose(&[1, 0]), "", |Elements { dtype, bytes, offset, layout }| {
        let source = MatrixSource { bytes, storage: storage_of(dtype), offset, layout: &layout, batch_axes: 0 };
        let matrix = pack(isa, &source, pool).map_err(out_of_memory)?;
        let size = matrix.bytes();
        Ok((matrix, size))
    })?;
    Ok(packed.map(|matrix| Box::new(Floats(matrix)) as _))
}

/// Nothing if the matrix is no weight, or does not suit panels.
fn pack(
    program: &Program,
    settings: &Linear,
    &Matrix { encoding, weights, grid }: &Matrix<&View>,
    depth: usize,
    loader: &mut Loader<'_>,
) -> Result<Option<Weights>> {
    let (Machine { isa, pool, .. }, length) = (loader.machine, |dim: &Dim| dim.as_usize().unwrap_or_default());
    let experts = if settings.has_experts { length(&weights.shape[0]) } else { 1 };
    let shape = [experts, length(&weights.shape[weights.rank() - 2]), depth];
    let mut pack = |view: &View, form: String, pack: &dyn Fn(&[u8]) -> Result<Buffer, OutOfMemory>| {
        loader.pack(program, view, &form, |Elements { dtype, bytes, offset, layout }| {
            let buffer =
                pack(&bytes[offset * dtype.size()..][..layout.count() * dtype.size()]).map_err(out_of_memory)?;
            let size = buffer.len();
            Ok((buffer, size))
        })
    };
    let Some(format) = encoding.format() else {
        let paneling = Paneling::new(shape);
        let packed = pack(weights, "panels".into(), &|bytes| paneling.interleave(bytes, weights.dtype.size(), pool))?;
        return Ok(packed.map(|packed| Weights::Floats(paneling, storage_of(weights.dtype), packed)));
    };
    // The GEMM driver has a shorter loop for a grid's plain quants, unless activations are rounded.
    let suits = |plan: &QuantizedPlan| {
        grid.iter().flatten().all(|view| plan.rounds() && plan.takes_groups(length(&view.shape[1])))
    };
    let Some(plan) = QuantizedPlan::new(isa, format, shape, settings.allows_int8).filter(suits) else {
        return Ok(None);
    };
    let form = format!("{format} in {:?}", plan.paneling);
    let mut arrays = Vec::new();
    for view in grid.into_iter().flatten() {
        let packed = pack(view, form.clone(), &|bytes| plan.paneling.interleave(bytes, size_of::<f32>(), pool))?;
        let Some(packed) = packed else { return Ok(None) };
        arrays.push((packed, length(&view.shape[1])));
    }
    let packed = pack(weights, form, &|bytes| plan.pack(bytes, pool))?;
    Ok(packed.map(|packed| Weights::Quantized(QuantizedPanels::new(plan, packed, arrays.try_into().ok()).into())))
}

impl Prepared for Paneled {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, layouts) = (bound.machine, [&bound.inputs[0], &bound.outputs[0]]);
        Ok(Box::new(LinearKernel::new(machine.isa, (&self.0, &self.1), layouts, bound.epilogue()?, machine.threads())?))
    }

    fn holds(&self, position: usize) -> bool {
        self.0.is_matrix_input(position)
    }
}

impl Prepared for Floats {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, b) = (bound.machine, Rhs::Packed(self.0.clone(), Vec::new()));
        let (x, out) = (&bound.inputs[0], &bound.outputs[0]);
        Ok(Box::new(Gemm::new(machine.isa, x, b, out, bound.epilogue()?, machine.threads())))
    }

    fn holds(&self, position: usize) -> bool {
        position == 1
    }
}
