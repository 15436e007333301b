//! Convolutions whose input is stored as `bf16`, and where such tensors pay.

use std::sync::Arc;

use frit_ir::{Result, error};

use super::depthwise::Depthwise;
use super::filters::{Arrangement, Form};
use super::geometry::Geometry;
use super::indirect::{Indirect, Operation};
use super::{Connections, Convolution, Filters, Method, PackedFilters, Slide, Sliding, THIN};
use crate::microkernel::{MicroKernel, Operands};
use crate::{Epilogue, Isa, Layout};

/// Whether a direct sum of pairs is faster than Winograd's method in `f32` at any size.
pub(super) fn outruns_winograd(isa: Isa) -> bool {
    MicroKernel::find(isa, Operands::Bf16).is_some_and(|kernel| kernel.has_tiles)
}

impl Convolution {
    /// Whether one by [rounded](PackedFilters::rounded) filters of this shape keeps its method with an input of `bf16`, and with
    /// such an output. Winograd's method has neither, so they are left in `f32` where some size may choose it.
    pub fn takes_bf16(isa: Isa, filters: &[usize], groups: usize, slides: &[Slide]) -> [bool; 2] {
        let arrangement = Arrangement::new(isa, &Layout::dense(filters), Connections { groups, transposed: false });
        let (Arrangement { form, inputs, outputs, .. }, Some(last)) = (&arrangement, slides.last()) else {
            return [false; 2];
        };
        let is_paired = arrangement.makes_pairs();
        let has_steps_of_one = slides.iter().all(|slide| slide.stride == 1);
        let may_transform = groups == 1 && *inputs >= THIN && arrangement.taps >= 3 && has_steps_of_one;
        let is_direct = !may_transform || is_paired && outruns_winograd(isa);
        let is_depthwise = *form == Form::Channels
            && *outputs == 1
            && Depthwise::has_loop(isa, [groups, 1], [last.taps, last.stride, last.dilation]);
        [is_depthwise || is_paired && is_direct, is_direct && groups * outputs >= THIN]
    }

    /// As [`Convolution::new`], for a dense input of `bf16`.
    ///
    /// # Errors
    /// As there, and when it does not [take](Convolution::takes_bf16) one.
    ///
    /// # Panics
    /// As there.
    pub fn of_bf16(
        isa: Isa,
        sliding: Sliding<'_>,
        packed: Arc<PackedFilters>,
        epilogue: Epilogue,
        threads: usize,
    ) -> Result<Self> {
        let geometry = Geometry::new(sliding, false)?;
        let (finite_filters, filters) = (Some(packed.are_finite || !geometry.is_padded()), Filters::Packed(packed));
        let arrangement = filters.arrangement(isa);
        let Arrangement { form, groups, inputs, outputs, transposed, pairs, .. } = arrangement;
        assert_eq!((geometry.channels, geometry.output_channels), (groups * inputs, groups * outputs));
        assert!(geometry.taps() == arrangement.taps && !transposed);
        let method = match pairs {
            Some(_) => geometry.in_pairs().map(|words| {
                let sums =
                    Operation::Gemm { kernel: MicroKernel::best(isa, Operands::Bf16), groups, depth: inputs / 2 };
                Box::new(Indirect::new(isa, words, sums, epilogue.output_type(), threads)) as Box<dyn Method>
            }),
            None => Depthwise::new(isa, geometry, 1, threads)
                .filter(|_| form == Form::Channels && outputs == 1 && geometry.channel_pitch == 1)
                .map(|depthwise| Box::new(depthwise.of_bf16()) as _),
        };
        let method =
            method.ok_or_else(|| error!(Unsupported, "this convolution has no method for an input of bf16"))?;
        Ok(Self { finite_filters, ..Self::assemble(None, Some((filters, arrangement)), method, epilogue, &geometry) })
    }
}
