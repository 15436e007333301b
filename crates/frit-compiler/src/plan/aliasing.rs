//! Proves that a step writes no element twice, and none that it also reads.
//!
//! A step may well read one part of a buffer and write another, as in a concatenation that is computed in place. Whether
//! two strided views meet is a bounded Diophantine equation, the same that NumPy's `shares_memory` solves.

use frit_ir::{Context, Op, Result, Sizes, ensure};
use rustc_hash::FxHashSet;

use crate::{Placement, Program, View};

/// An output that only a binding's sizes can clear.
#[derive(Debug)]
pub(super) struct Hazard {
    step: usize,
    /// Its position among the step's views.
    output: usize,
    /// The position of another view of the same buffer. Without one, its own elements may coincide.
    other: Option<usize>,
}

/// The hazards of each segment.
pub(super) fn hazards(program: &Program) -> Vec<Vec<Hazard>> {
    let mut hazards: Vec<Vec<Hazard>> = program.segments.iter().map(|_| Vec::new()).collect();
    let mut layouts = FxHashSet::default();
    for (segment, steps) in program.segments.iter().enumerate() {
        for position in steps.clone() {
            let step = &program.steps[position];
            // Such a step works on copies, and its results are stored when the next segment starts.
            let is_deferred = !step.op.defines().is_empty();
            let segment = segment + usize::from(is_deferred);
            for (view, output) in step.outputs.iter().zip(step.reads().count()..) {
                let is_strided = !view.is_dense() && layouts.insert((segment, &view.shape, &view.strides));
                let others = step.views().take(output).enumerate();
                let others = others.filter(|(_, other)| !is_deferred && other.buffer == view.buffer);
                let others = others.map(|(other, _)| Some(other)).chain(is_strided.then_some(None));
                hazards[segment].extend(others.map(|other| Hazard { step: position, output, other }));
            }
        }
    }
    hazards
}

impl Hazard {
    pub(super) fn check(&self, program: &Program, sizes: &Sizes) -> Result<()> {
        let step = &program.steps[self.step];
        let views: Vec<&View> = step.views().collect();
        let place = |view| program.place(view, sizes).context(|| step.label());
        let (output, label) = (views[self.output], step.label());
        let written = place(output)?;
        let Some(other) = self.other.map(|other| views[other]) else {
            ensure!(!repeats(&written), Internal, "{label} would write an element of {output} twice, with {sizes}");
            return Ok(());
        };
        let read = place(other)?;
        // A map reads each element just before it writes that one, and a cache update leaves the old ones where they are.
        let keeps_cache =
            matches!(step.op, Op::CacheUpdate { truncates: false, .. } | Op::WritePages(_)) && self.other == Some(0);
        let is_in_place = (matches!(step.op, Op::Map(_)) || keeps_cache)
            && (written.offset, &written.shape) == (read.offset, &read.shape)
            && (0..written.shape.len())
                .all(|axis| written.shape[axis] < 2 || written.strides[axis] == read.strides[axis]);
        ensure!(
            is_in_place || !meet(&written, &read),
            Internal,
            "{label} would write {output} over {other}, with {sizes}"
        );
        Ok(())
    }
}

/// The size of each axis's stride, with its last index. Axes of length 1 move nothing, and are left out.
fn axes(view: &Placement) -> impl Iterator<Item = (usize, usize)> {
    let moving = view.shape.iter().zip(&view.strides).filter(|(length, _)| **length > 1);
    moving.map(|(length, stride)| (stride.unsigned_abs(), length - 1))
}

/// Whether some stride fails to step over all the smaller ones.
fn repeats(view: &Placement) -> bool {
    let mut axes: Vec<_> = axes(view).collect();
    axes.sort_unstable();
    let extend = |reach: usize, &(stride, last): &(usize, usize)| (stride > reach).then(|| reach + stride * last);
    !view.span.is_empty() && axes.iter().try_fold(0, extend).is_none()
}

/// Whether two views have an element in common: counting up from the lowest of `a`, and down from the highest of `b`.
fn meet(a: &Placement, b: &Placement) -> bool {
    if a.span.is_empty() || b.span.is_empty() || b.span.end <= a.span.start {
        return false;
    }
    let mut terms: Vec<_> = axes(a).chain(axes(b)).filter(|&(stride, _)| stride > 0).collect();
    terms.sort_unstable();
    // Axes that together reach every multiple of the smaller stride are one, which keeps the search narrow.
    terms.dedup_by(|(stride, last), (smaller, reach)| {
        let joins = stride.is_multiple_of(*smaller) && *stride / *smaller <= *reach + 1;
        *reach += if joins { *stride / *smaller * *last } else { 0 };
        joins
    });
    sums_to(&terms, b.span.end - 1 - a.span.start)
}

/// Whether some index for each of `terms`, whose strides rise, makes their offsets add up to `total`.
fn sums_to(terms: &[(usize, usize)], total: usize) -> bool {
    let Some((&(stride, last), smaller)) = terms.split_last() else { return total == 0 };
    let reach: usize = smaller.iter().map(|(stride, last)| stride * last).sum();
    let first = total.saturating_sub(reach).div_ceil(stride);
    (first..=last.min(total / stride)).any(|index| sums_to(smaller, total - index * stride))
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// A view, and the position of each of its elements.
    fn random_view(rng: &mut SmallRng) -> (Placement, Vec<usize>) {
        let (offset, rank) = (rng.random_range(200..230), rng.random_range(0..4));
        let shape: Vec<usize> = (0..rank).map(|_| rng.random_range(1..5)).collect();
        let strides: Vec<isize> = (0..rank).map(|_| rng.random_range(-12..13i32) as isize).collect();
        let mut elements = vec![offset];
        for (&length, &stride) in shape.iter().zip(&strides) {
            let along = |&start: &usize| (0..length as isize).map(move |at| start.wrapping_add_signed(at * stride));
            elements = elements.iter().flat_map(along).collect();
        }
        elements.sort_unstable();
        (Placement { offset, shape, strides, span: elements[0]..elements[elements.len() - 1] + 1 }, elements)
    }

    #[test]
    fn the_proofs_agree_with_listing_every_element() {
        let mut rng = SmallRng::seed_from_u64(3);
        for _ in 0..5000 {
            let [(a, in_a), (b, in_b)] = [(); 2].map(|()| random_view(&mut rng));
            assert_eq!(meet(&a, &b), in_a.iter().any(|element| in_b.contains(element)), "{a:?} {b:?}");
            assert!(repeats(&a) || in_a.is_sorted_by(|a, b| a < b), "{a:?}");
        }
    }
}
