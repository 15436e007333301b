mod case;
mod pools;
mod winograd;

use frit_ir::{Binary, Expr};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::*;
use crate::ThreadPool;
use crate::microkernel::Storage;
use crate::views::{View, assert_close, rounded};
use case::{Case, RANDOM, Values, long_lines};

#[test]
fn random_windows_match_plain_sums() {
    let random = &mut SmallRng::seed_from_u64(1);
    let channels = [[1, 1], [1, 3], [3, 17], [5, 2], [17, 1], [19, 3], [16, 33], [2, 67], [0, 2], [2, 0]];
    for round in 0..240 {
        let case = Case::random(random, channels[round % channels.len()]).grouped([1, 1, 2, 19][round / 10 % 4]);
        let case = if case.channels[0] * case.channels[1] > 60 { case.grouped(1 + round / 10 % 2) } else { case };
        if round < 120 { case } else { case.transposed() }.check();
    }
}

#[test]
fn deep_filters_are_summed_in_blocks() {
    Case::new(&[(7, 3, 2, 1, 1, 1); 2], [130, 70]).check_by("indirect");
    Case::new(&[(9, 2, 2, 1, 0, 1)], [1031, 20]).check_by("indirect");
    Case::new(&[(11, 1, 2, 1, 0, 0); 2], [40, 600]).check_by("indirect");
    Case::new(&[(5, 4, 2, 1, 1, 1)], [600, 9]).transposed().check_by("2 phases");
}

#[test]
fn taps_that_read_only_padding_are_skipped() {
    for dilation in [5, 11, 30] {
        let axes =
            [(23, 3, 1, dilation, dilation as isize, dilation as isize), (12, 3, 2, dilation, dilation as isize, 40)];
        Case { batch: 2, ..Case::new(&axes, [17, 9]) }.check_by("indirect");
        Case::new(&axes, [1, 1]).grouped(19).check_by("depthwise");
    }
    Case::new(&[(2, 3, 1, 1, 3, 1), (9, 1, 1, 1, 0, 0), (40, 2, 1, 1, 0, 0)], [5, 9]).check_by("indirect");
    Case::new(&[(300, 64, 2, 9, 400, 400)], [3, 9]).check_by("indirect");
}

#[test]
fn stems_read_planar_and_interleaved_images() {
    for planar in [false, true] {
        Case { planar, ..Case::new(&[(45, 7, 2, 1, 3, 3), (38, 7, 2, 1, 3, 2)], [3, 20]) }.check_by("staged");
        let patches = Case { planar, ..Case::new(&[(32, 16, 16, 1, 0, 0); 2], [3, 20]) };
        assert_eq!(patches.check().contains("staged"), planar);
    }
    Case::new(&[(3, 2, 1 << 40, 1, 1 << 40, 0)], [2, 5]).check_by("indirect");
    Case::new(&[(30, 3, 2, 1, -3, 2)], [2, 5]).check_by("staged");
}

#[test]
fn long_signals_cross_many_tasks() {
    Case::new(&[(700, 7, 1, 3, 9, 9)], [32, 1]).check_by("dot products");
    Case::new(&[(400, 3, 1, 9, 9, 9)], [1, 1]).grouped(70).check_by("depthwise, blocks");
    Case::new(&[(330, 8, 4, 1, 2, -3)], [9, 18]).transposed().check_by("4 phases");
    Case::new(&[(13, 4, 2, 1, 1, 1), (40, 3, 2, 1, -1, 0)], [6, 7]).transposed().check_by("4 phases");
    Case { batch: 2, ..Case::new(&[(3, 2, 2, 1, 0, 0), (53, 4, 3, 2, 1, 0)], [6, 7]) }
        .transposed()
        .check_by("6 phases");
    Case::new(&[(70, 4, 2, 1, 1, 1)], [1, 1]).grouped(21).transposed().check_by("depthwise");
    Case { batch: 0, ..Case::new(&[(9, 3, 1, 1, 1, 1)], [3, 4]) }.check();
}

#[test]
fn depthwise_loops_match_plain_sums() {
    for (taps, stride) in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)] {
        let axis = |length| (length, taps, stride, 1, taps as isize / 2, taps as isize / 2 + 1);
        let depthwise = |axes: &[_], outputs, groups| Case::new(axes, [1, outputs]).grouped(groups);
        Case { batch: 2, ..depthwise(&[axis(9), axis(31)], 1, 37) }.check_by("at a time");
        depthwise(&[axis(3), axis(290)], 1, 17).check_by("at a time");
        depthwise(&[axis(4), axis(2)], 1, 453).check_by("at a time");
        depthwise(&[(3, 2, 1, 2, 4, 1), axis(3), axis(8)], 3, 6).check_by("at a time, input staged");
    }
}

#[test]
fn wide_depthwise_filters_are_summed_in_chunks() {
    for (length, taps, pad) in [(20, 2, 1), (9, 4, 3), (31, 13, 6), (5, 31, 40), (50, 27, -2)] {
        let case = Case::new(&[(4, 3, 2, 1, 1, 1), (length, taps, 1, 1, pad, 7)], [1, 1]);
        case.grouped(19).check_by("depthwise, 7 pixels");
    }
}

#[test]
fn few_channels_are_filtered_along_their_lines() {
    let random = &mut SmallRng::seed_from_u64(3);
    for (channels, groups) in [([1, 1], 1), ([1, 1], 3), ([1, 2], 2), ([3, 2], 1), ([2, 3], 2)].repeat(4) {
        let values: [Values; 2] = [|at, value| if at.iter().sum::<usize>() == 77 { f32::NAN } else { value }, RANDOM];
        Case { values, ..long_lines(random, channels).grouped(groups) }.check_by("planar");
    }
}

#[test]
fn narrow_groups_share_vectors() {
    for (width, groups) in [(2, 3), (4, 19), (8, 5), (16, 5)] {
        let case = Case::new(&[(9, 3, 2, 1, 1, 1), (13, 3, 1, 2, 2, 0)], [width; 2]);
        case.grouped(groups).check_by("whole groups");
    }
}

#[test]
fn weights_that_are_not_finite_never_meet_the_padding() {
    let filters: Values = |at, w| match (at[0] % 3, at[1..].iter().sum::<usize>()) {
        (0, 0) => f32::INFINITY,
        (1, 2) => f32::NAN,
        _ => w,
    };
    let random = &mut SmallRng::seed_from_u64(3);
    let layers = [([3, 17], 1), ([17, 20], 1), ([19, 1], 1), ([1, 1], 19), ([4, 4], 5), ([1, 3], 2)];
    for (round, (channels, groups)) in layers.repeat(16).into_iter().enumerate() {
        let case = Case { values: [RANDOM, filters], ..Case::random(random, channels).grouped(groups) };
        if round < 60 { case } else { case.transposed() }.check();
    }
}

/// Work that grew with the product of any two of these sizes would take hours.
#[test]
fn huge_strides_and_windows_cost_no_more_than_their_sums() {
    let isa = Isa::best();
    let run = |case: Case, is_pool: bool| {
        let (mut input, output) = (case.input(), case.output(3));
        input.values.fill(1.0);
        let sliding = Sliding { input: &input.layout, output: &output.layout, slides: &case.slides() };
        let mut filters = case.filters();
        filters.values.fill(1.0);
        let operand = Filters::Operand(filters.layout.clone(), case.connections);
        let found = output.written_by(&[&input, &filters][..2 - usize::from(is_pool)], |threads| match is_pool {
            true => Convolution::pool(isa, sliding, Pool::Sum, Epilogue::none(isa), threads).unwrap(),
            false => Convolution::new(isa, sliding, operand.clone(), Epilogue::none(isa), threads).unwrap(),
        });
        // Each input meets each tap once.
        let sum: f64 = found.chunks_exact(4).map(|pixel| f64::from(pixel[0])).sum();
        assert_eq!(sum as usize, input.layout.count() * filters.layout.count(), "{case:?}");
    };
    let long = 299_999;
    for axis in [(2, 2, 1500, 1, 0, 0), (2, 500, 500, 1, 0, 0), (2, 500, 1, 1, 0, 0), (2, 3, 1, 400, 0, 0)] {
        run(Case::new(&[axis; 2], [1, 1]).transposed(), false);
    }
    for is_pool in [false, true] {
        run(Case::new(&[(2, 300_000, 1, 1, long, long)], [1, 1]), is_pool);
        run(Case::new(&[(2, 500, 1, 1, 499, 499); 2], [1, 1]), is_pool);
    }
}

#[test]
fn strides_beyond_the_filter_leave_gaps() {
    Case::new(&[(3, 2, 170, 1, 1, 0), (2, 3, 300, 2, 0, -7)], [2, 3]).transposed().check();
    Case { batch: 2, ..Case::new(&[(60, 4, 6, 4, 3, 0)], [5, 70]) }.transposed().check();
}

#[test]
fn pairs_of_bf16_numbers_are_multiplied_exactly() {
    let paired = |axes: &[_], channels| Case { in_bf16: true, ..Case::new(axes, channels) };
    // Arm's tests cover only the machine's own instructions.
    if Isa::for_tests().into_iter().all(|isa| crate::microkernel::Bf16Dot::detect(isa).is_none()) {
        return;
    }
    paired(&[(7, 3, 2, 1, 1, 1); 2], [130, 128]).check_by("in bf16");
    Case { planar: true, batch: 2, ..paired(&[(9, 2, 2, 1, 0, 1), (5, 1, 1, 1, 0, 0)], [18, 64]) }.check_by("in bf16");
    paired(&[(5, 4, 2, 1, 1, 1)], [1200, 64]).transposed().check_by("2 phases, multiplied in bf16");
    paired(&[(3, 3, 1, 1, 1, 1); 2], [34, 64]).check_by("in bf16");
    // A task of one line leaves out the taps above or below it, and must still sum the others in the same order.
    paired(&[(5, 5, 2, 1, 2, 2), (191, 5, 2, 1, 2, 2)], [90, 16]).check_by("in bf16");
    paired(&[(5, 3, 2, 1, 1, 1); 2], [36, 23]).grouped(3).check_by("in bf16");
    for (side, channels) in [(16, [134, 128]), (36, [70, 85])] {
        // The outlier has its tiles summed directly.
        let outlier: Values = |at, value| if at[1..] == [3, 3, 0] { 1e4 } else { value };
        let descriptions = Case { values: [outlier, RANDOM], ..paired(&[(side, 3, 1, 1, 1, 1); 2], channels) }.check();
        for (isa, line) in Isa::for_tests().into_iter().zip(descriptions.lines()) {
            assert_eq!(line.contains("Winograd"), !super::bf16::outruns_winograd(isa), "{line}");
        }
    }
    for channels in [[17, 64], [18, 3], [8, 64]] {
        assert!(!paired(&[(5, 3, 2, 1, 1, 1)], channels).check().contains("bf16"));
    }
}

#[test]
fn an_input_and_a_result_of_bf16_give_the_bits_of_rounded_ones() {
    let cases = [
        Case { batch: 2, ..Case::new(&[(7, 3, 2, 1, 1, 1); 2], [38, 70]) },
        Case::new(&[(9, 1, 2, 1, 0, 0), (1, 1, 1, 1, 0, 0)], [16, 17]),
        Case::new(&[(40, 5, 3, 2, 4, 1)], [32, 24]).grouped(2),
        Case::new(&[(9, 3, 1, 1, 1, 1); 2], [1, 1]).grouped(37),
        Case::new(&[(6, 5, 2, 1, 2, 2), (33, 5, 2, 1, 2, 2)], [1, 1]).grouped(16),
        Case::new(&[(20, 9, 1, 1, 4, 4)], [1, 1]).grouped(50),
    ];
    for (case, isa) in cases.iter().flat_map(|case| Isa::for_tests().into_iter().map(move |isa| (case, isa))) {
        let (mut input, filters, out) = (View::dense(1, &case.input().layout.shape), case.filters(), case.output(3));
        input.values[5] = f32::NAN;
        let (slides, groups) = (&case.slides(), case.connections.groups);
        let takes = Convolution::takes_bf16(isa, &filters.layout.shape, groups, slides);
        assert_eq!(takes, [case.channels[0] == 1 || crate::microkernel::Bf16Dot::detect(isa).is_some(), true]);
        let (bytes, pool) = (bytemuck::cast_slice(&filters.values), ThreadPool::shared(1));
        let source = FilterSource { bytes, storage: Storage::F32, offset: 0, layout: &filters.layout };
        let packed = Arc::new(PackedFilters::new(isa, source, case.connections, pool).unwrap().rounded(pool).unwrap());
        let sliding = Sliding { input: &input.layout, output: &out.layout, slides };
        let epilogue = |dtype| {
            let expr = Expr::build(&[DType::F32], |e, x| e.binary(Binary::Max, x[0], -1.0).map(|y| e.cast(y, dtype)));
            Epilogue::new(isa, &expr.unwrap(), &out.layout.shape, &[]).unwrap()
        };
        let of_f32 =
            |dtype, n| Convolution::new(isa, sliding, Filters::Packed(packed.clone()), epilogue(dtype), n).unwrap();
        let expected = rounded(&out.written_by(&[&input.rounded()], |threads| of_f32(DType::F32, threads)));
        let found = match takes[0] {
            true => out.narrowly_written_by(&[&input.narrowed()], |threads| {
                Convolution::of_bf16(isa, sliding, packed.clone(), epilogue(DType::BF16), threads).unwrap()
            }),
            false => out.narrowly_written_by(&[&input.rounded()], |threads| of_f32(DType::BF16, threads)),
        };
        assert_close(&found, &expected, 0.0, &format!("{isa} {case:?}"));
    }
}

#[test]
fn what_no_method_serves_is_refused() {
    let isa = Isa::best();
    let refuses = |shape: &[usize], output: &Layout, slide: Slide| {
        let sliding = Sliding { input: &Layout::dense(shape), output, slides: &vec![slide; shape.len() - 2] };
        Convolution::pool(isa, sliding, Pool::Sum, Epilogue::none(isa), 1).is_err()
    };
    let (slide, shape) = (Slide { taps: 1, stride: 1, dilation: 1, before: 0 }, [1, 4, 3]);
    assert!(!refuses(&shape, &Layout::dense(&shape), slide));
    assert!(refuses(&[2; 6], &Layout::dense(&[2; 6]), slide));
    assert!(refuses(&shape, &Layout { shape: shape.to_vec(), strides: vec![12, 1, 4] }, slide));
    assert!(refuses(&shape, &Layout::dense(&shape), Slide { stride: usize::MAX, ..slide }));
    assert!(refuses(&shape, &Layout::dense(&shape), Slide { taps: 1 << 30, ..slide }));
}
