//! Convolutions and maximum pools of bytes.

use std::sync::Arc;

use frit_compiler::{Program, Step};
use frit_ir::{DType, Dim, Op, Reduction, Result, Window};
use frit_simd::conv::{Codes, Convolution, Im2col, MaxOfBytes, PackedFilters, Slide, Sliding};
use frit_simd::gemm::{Gemm, Int8Spec, PackedInt8, Rhs};
use frit_simd::microkernel::{MicroKernel, Operands, Packing};
use frit_simd::{Epilogue, Isa, Kernel, Layout};

use super::conv::{MAX_AXES, slides};
use super::matmul::repeated;
use super::{Bound, Prepared};
use crate::weights::{Elements, Loader};
use crate::{Machine, out_of_memory};

/// The most taps whose products of differences of bytes `f32` sums exactly.
const EXACT_TAPS: usize = (1 << 24) / (255 * 255);

/// The fewest outputs of a group that are worth a matmul.
const GROUP_OUTPUTS: usize = 16;

/// The fewest inputs of narrower groups that are worth being merged into such a one.
const MERGED_INPUTS: usize = 4;

struct Int8Conv<T> {
    window: Window,
    groups: usize,
    filters: T,
}

/// Filters for the int8 GEMM.
struct Matrices {
    /// Nothing unless they are weights.
    packed: Option<Arc<PackedInt8>>,
    /// See [`Int8Spec::is_symmetric`].
    is_symmetric: bool,
}

fn numbers(shape: &[Dim]) -> Option<Vec<usize>> {
    shape.iter().map(Dim::as_usize).collect()
}

/// Whether filters of this shape have groups so narrow that the depthwise loop serves them best.
fn is_depthwise(isa: Isa, window: &Window, groups: usize, filters: &[usize]) -> bool {
    let (&[outputs, ref taps @ .., inputs], Some(axis)) = (filters, window.strides.len().checked_sub(1)) else {
        return false;
    };
    let last = Slide { taps: taps[axis], stride: window.strides[axis], dilation: window.dilations[axis], before: 0 };
    // An instruction for four products of bytes wins sooner, even where some of them are zeros.
    let widest = if MicroKernel::best(isa, Operands::Int8).packing == Packing::U8x4 { 4 } else { 8 };
    outputs == groups * inputs
        && (1..=widest).contains(&inputs)
        && taps.iter().product::<usize>() <= EXACT_TAPS
        && Convolution::has_depthwise_loop(isa, [outputs, inputs], last)
}

/// How many neighboring groups become one, whose filters have zeros for the others' channels.
fn merged(groups: usize, filters: &[usize]) -> usize {
    let most =
        if filters[filters.len() - 1] >= MERGED_INPUTS { GROUP_OUTPUTS / (filters[0] / groups).max(1) } else { 1 };
    (1..=most).rfind(|count| groups.is_multiple_of(*count)).unwrap_or(1)
}

/// See [`Target::slides_over_bytes`](frit_compiler::Target::slides_over_bytes).
pub fn pays(isa: Isa, op: &Op, shape: &[Dim]) -> bool {
    shape.len() <= MAX_AXES + 2
        && match *op {
            Op::Conv { ref window, groups } => numbers(shape).is_some_and(|filters| {
                let is_wide = groups == 1 || filters[0] / groups * merged(groups, &filters) >= GROUP_OUTPUTS;
                is_wide || is_depthwise(isa, window, groups, &filters)
            }),
            _ => Dim::from(MaxOfBytes::CHANNELS).is_at_most(&shape[shape.len() - 1]),
        }
}

pub fn prepare(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Option<Box<dyn Prepared>>> {
    let (Machine { isa, pool, .. }, x) = (loader.machine, &step.inputs[0]);
    let (window, groups) = match step.op.clone() {
        Op::Int8Conv { window, groups } if x.rank() <= MAX_AXES + 2 => (window, groups),
        Op::Pool { kind: Reduction::Max, taps, window } if pays(isa, &step.op, &x.shape) => {
            return Ok(Some(Box::new(move |bound: &Bound<'_>| bind_pool(bound, &taps, &window))));
        }
        _ => return Ok(None),
    };
    let is_signed = step.inputs[1].dtype == DType::I8;
    let code =
        |&zero: &i32| if is_signed { i8::try_from(zero).ok().map(i8::cast_unsigned) } else { u8::try_from(zero).ok() };
    let zeros: Option<Vec<u8>> = zero_points(program, step, loader)?.and_then(|zeros| zeros.iter().map(code).collect());
    let has_scale = step.inputs.len() > 4;
    if numbers(&step.inputs[1].shape).is_some_and(|shape| has_scale && is_depthwise(isa, &window, groups, &shape))
        && let Some(zeros) = &zeros
        && let Some(filters) = centered_filters(program, step, zeros, loader)?
    {
        return Ok(Some(Box::new(Int8Conv { window, groups, filters })));
    }
    let is_symmetric =
        zeros.as_ref().is_some_and(|zeros| zeros.iter().all(|&zero| zero == if is_signed { 0 } else { 128 }));
    let count = numbers(&step.inputs[1].shape).filter(|_| zeros.is_some()).map_or(1, |shape| merged(groups, &shape));
    let zeros = zeros.filter(|_| count > 1).unwrap_or_default();
    let pack = |Elements { dtype, mut bytes, mut offset, mut layout }: Elements<'_>| {
        let spread;
        if count > 1 {
            (spread, layout) = block_diagonal(&bytes[offset..], &layout, [groups, count], &zeros);
            (bytes, offset) = (&spread, 0);
        }
        let layout = matrices(&layout, groups / count, 0);
        let packed = PackedInt8::new(isa, bytes, offset, &layout, dtype == DType::I8, pool).map_err(out_of_memory)?;
        let size = packed.bytes();
        Ok((packed, size))
    };
    let packed =
        loader.pack(program, &step.inputs[1], &format!("{groups} groups, {count} to a matrix with {zeros:?}"), pack)?;
    let groups = if packed.is_some() { groups / count } else { groups };
    Ok(Some(Box::new(Int8Conv { window, groups, filters: Matrices { packed, is_symmetric } })))
}

/// Dense filters in `groups`, spread over the channels of `count` groups each. The new weights are their zero points.
fn block_diagonal(bytes: &[u8], filters: &Layout, [groups, count]: [usize; 2], zeros: &[u8]) -> (Vec<u8>, Layout) {
    let (mut shape, last) = (filters.shape.clone(), filters.rank() - 1);
    let (inputs, group_taps) = (shape[last], shape[..last].iter().product::<usize>() / groups);
    shape[last] *= count;
    let mut spread =
        Vec::from_iter(zeros.iter().flat_map(|&zero| std::iter::repeat_n(zero, filters.count() * count / zeros.len())));
    for (tap, (wide, weights)) in spread.chunks_exact_mut(count * inputs).zip(bytes.chunks_exact(inputs)).enumerate() {
        wide[tap / group_taps % count * inputs..][..inputs].copy_from_slice(weights);
    }
    (spread, Layout::dense(&shape))
}

/// The zero points of the filters, if they are weights.
fn zero_points(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Option<Arc<Vec<i32>>>> {
    loader.pack(program, &step.inputs[3], "", |Elements { bytes, offset, layout, .. }| {
        let words = &bytes.as_chunks().0[offset..][..layout.shape.iter().product()];
        Ok((Vec::from_iter(words.iter().map(|&word| i32::from_le_bytes(word))), size_of_val(words)))
    })
}

/// Filters for the depthwise loop, less the zero points that have these codes. Nothing unless they are weights.
fn centered_filters(
    program: &Program,
    step: &Step,
    zeros: &[u8],
    loader: &mut Loader<'_>,
) -> Result<Option<Arc<PackedFilters>>> {
    let Machine { isa, pool, .. } = loader.machine;
    loader.pack(program, &step.inputs[1], &format!("less {zeros:?}"), |Elements { dtype, bytes, offset, layout }| {
        let (codes, last) = (&bytes[offset..][..layout.count()], layout.rank() - 1);
        let level = |code: u8| if dtype == DType::I8 { i16::from(code.cast_signed()) } else { code.into() };
        let centered = |(at, &code)| level(code) - level(zeros[at / (codes.len() / zeros.len())]);
        let steps = Vec::from_iter(codes.iter().enumerate().map(centered));
        let shape = [layout.shape[0], layout.shape[1..last].iter().product(), layout.shape[last]];
        let filters = PackedFilters::of_steps(isa, &steps, shape, pool).map_err(out_of_memory)?;
        let size = filters.bytes();
        Ok((filters, size))
    })
}

/// Dense filters as `[groups, 1.., depth, outputs of a group]`, with so many axes of 1.
fn matrices(filters: &Layout, groups: usize, ones: usize) -> Layout {
    let (outputs, depth) = (filters.shape[0] / groups, filters.shape[1..].iter().product());
    let mut layout = Layout::dense(&[&[groups][..], &vec![1; ones], &[outputs, depth]].concat());
    layout.shape.swap(ones + 1, ones + 2);
    layout.strides.swap(ones + 1, ones + 2);
    layout
}

/// A view of the output's shape, with the groups of its channels as a first axis.
fn by_group(view: &Layout, groups: usize) -> Layout {
    let (mut view, last) = (view.clone(), view.rank() - 1);
    view.shape[last] /= groups;
    view.strides.insert(0, view.strides[last] * view.shape[last] as isize);
    view.shape.insert(0, groups);
    view
}

fn bind_pool(bound: &Bound<'_>, taps: &[usize], window: &Window) -> Result<Box<dyn Kernel>> {
    let (machine, slides, is_signed) =
        (bound.machine, &slides(bound, window, taps)?, bound.step.inputs[0].dtype == DType::I8);
    let sliding = Sliding { input: &bound.inputs[0], output: &bound.outputs[0], slides };
    Ok(Box::new(MaxOfBytes::new(machine.isa, sliding, is_signed, machine.threads())?))
}

impl<T> Int8Conv<T> {
    fn slides(&self, bound: &Bound<'_>) -> Result<Vec<Slide>> {
        slides(bound, &self.window, &bound.inputs[1].shape[1..bound.inputs[1].rank() - 1])
    }
}

impl Prepared for Int8Conv<Arc<PackedFilters>> {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, slides, scales) = (bound.machine, &self.slides(bound)?, &bound.inputs[4].shape);
        let sliding = Sliding { input: &bound.inputs[0], output: &bound.outputs[0], slides };
        let codes = Codes {
            are_signed: bound.step.inputs[0].dtype == DType::I8,
            scale_stride: usize::from(scales[scales.len() - 1] > 1),
            group_channels: bound.inputs[0].shape[bound.inputs[0].rank() - 1] / self.groups,
        };
        let (filters, epilogue) = (self.filters.clone(), bound.epilogue()?);
        Ok(Box::new(Convolution::depthwise_of_bytes(
            machine.isa,
            (sliding, codes),
            filters,
            epilogue,
            machine.threads(),
        )?))
    }

    fn holds(&self, position: usize) -> bool {
        matches!(position, 1 | 3)
    }
}

impl Prepared for Int8Conv<Matrices> {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (isa, output, groups) = (bound.machine.isa, &bound.outputs[0], self.groups);
        let (pixels, c) = (&output.shape[..output.rank() - 1], by_group(output, groups));
        let im2col = Im2col::new(Sliding { input: &bound.inputs[0], output, slides: &self.slides(bound)? }, groups)?;
        let b = match self.filters.packed.clone() {
            Some(packed) => {
                Rhs::PackedInt8(packed, Vec::from_iter((0..pixels.len()).map(|axis| isize::from(axis == 0))))
            }
            None => {
                Rhs::Operand(super::matmul::with_batch_of(&matrices(&bound.inputs[1], groups, pixels.len() - 1), &c))
            }
        };
        let grouped = |views: &[Layout]| {
            Vec::from_iter(views.iter().map(|view| by_group(&repeated(view, &output.shape), groups)))
        };
        let (a, parameters) = (im2col.view(pixels), grouped(&bound.inputs[2..]));
        let spec = Int8Spec {
            kernel: MicroKernel::best(isa, Operands::Int8),
            signed: [0, 1].map(|position| bound.step.inputs[position].dtype == DType::I8),
            a_zero: &parameters[0],
            b_zero: &parameters[1],
            scale: parameters.get(2),
            im2col: Some(im2col),
            is_symmetric: self.filters.is_symmetric,
        };
        let epilogue = match &bound.step.epilogue {
            Some(epilogue) => Epilogue::new(isa, &epilogue.expr, &c.shape, &grouped(bound.operands))?,
            None => Epilogue::none(isa),
        };
        Ok(Box::new(Gemm::int8(isa, &a, b, &c, &spec, epilogue, bound.machine.threads())))
    }

    fn holds(&self, position: usize) -> bool {
        position == 1 && self.filters.packed.is_some()
    }
}

#[cfg(test)]
mod tests;
