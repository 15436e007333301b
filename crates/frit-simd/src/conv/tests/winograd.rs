//! Winograd's method, and what keeps awkward values from it.

use super::case::{Case, Values};

#[test]
fn winograd_sums_the_planes_of_a_volume() {
    let image = [(12, 3, 1, 1, 1, 1), (15, 3, 1, 1, 1, 1)];
    for planes in [(4, 3, 1, 1, 1, 1), (3, 1, 1, 1, 0, 0), (6, 2, 2, 2, 0, 1)] {
        Case { batch: 2, ..Case::new(&[planes, image[0], image[1]], [16, 49]) }.check_by("F(4x4, 3x3)");
    }
    Case::new(&[(3, 2, 1, 1, 0, 0), (2, 1, 1, 1, 0, 0), (60, 7, 1, 1, 3, 3)], [32, 64]).check_by("4 x F(5, 4)");
}

#[test]
fn winograd_matches_plain_sums() {
    let same = |length, taps: usize, dilation: usize| {
        let pad = ((taps - 1) * dilation / 2) as isize;
        (length, taps, 1, dilation, pad, pad)
    };
    Case::new(&[same(14, 3, 1), same(11, 3, 1)], [149, 70]).check_by("4x4");
    Case { batch: 2, ..Case::new(&[(37, 3, 1, 1, 0, 2), (43, 3, 1, 1, 2, 1)], [33, 35]) }.check_by("transformed once");
    Case { planar: true, ..Case::new(&[same(23, 3, 2), same(22, 3, 3)], [40, 33]) }.check_by("4x4");
    Case::new(&[same(1031, 3, 2)], [40, 33]).check_by("1 x F(4, 3)");
    assert!(!Case::new(&[same(101, 3, 1)], [70, 65]).check().contains("Winograd"));
    Case { batch: 3, ..Case::new(&[same(203, 5, 6)], [48, 33]) }.check_by("1 x F(4, 5)");
    Case::new(&[same(3, 1, 1), same(173, 7, 12)], [64, 40]).check_by("2 x F(5, 4)");
    Case::new(&[same(1200, 4, 1)], [530, 17]).check_by("transformed once");
}

/// A small layer for each variant of Winograd's method.
fn winograd_cases() -> [Case; 6] {
    let image = [(13, 3, 1, 1, 1, 1), (19, 3, 1, 1, 1, 1)];
    [
        Case::new(&image, [19, 33]),
        Case::new(&[(2, 2, 1, 1, 1, 0), (16, 3, 1, 2, 2, 2), (16, 3, 1, 2, 2, 2)], [16, 32]),
        Case { in_bf16: true, ..Case::new(&[(16, 3, 1, 1, 1, 1); 2], [50, 64]) },
        Case::new(&[(1030, 3, 1, 1, 2, 0)], [64, 32]),
        Case::new(&[(170, 5, 1, 2, 8, 0)], [40, 32]),
        Case::new(&[(130, 7, 1, 1, 6, 0)], [32, 32]),
    ]
}

/// A few pixels, which lie at every position of some tile.
fn is_marked(at: &[usize]) -> bool {
    at[1..at.len() - 1].iter().fold(0, |sum, at| sum * 20 + at) % 43 == 11
}

#[test]
fn winograd_keeps_awkward_inputs_in_their_windows() {
    let inputs: [Values; 6] = [
        |at, x| match (is_marked(at), at[at.len() - 1], at[at.len() - 2] % 5) {
            (true, 15, kind) => [-1e9, f32::NAN, f32::INFINITY, 3e38, 5e3][kind],
            _ => x,
        },
        // Just too small to be noticed.
        |at, x| if is_marked(at) && at[at.len() - 1] == 0 { 60.0 } else { x },
        // Every window holds a marker.
        |at, x| if at[at.len() - 2] % 3 == 0 && at[at.len() - 1] == 2 { 1e9 } else { x },
        // Holes.
        |at, x| if at[at.len() - 2] % 23 < 9 { 0.0 } else { x.max(0.0) },
        // A fade.
        |at, x| x * 0.1f32.powi((at[at.len() - 2] % 20) as i32),
        // Only the transforms would overflow.
        |_, x| x * 1e37,
    ];
    for case in winograd_cases() {
        for input in inputs {
            Case { values: [input, |_, w| w / 64.0], ..case.clone() }.check_by("Winograd");
        }
    }
}

#[test]
fn a_large_channel_hides_no_outlier_from_winograd() {
    let input: Values = |at, x| match at[at.len() - 1] {
        3 => 1e9,
        4 if is_marked(at) => 1e7,
        _ => x,
    };
    let filters: [Values; 3] = [
        |at, w| if at[at.len() - 1] == 3 { w * 1e-9 } else { w },
        |at, w| if at[at.len() - 1] == 3 { 0.0 } else { w },
        |at, w| if at[at.len() - 1] == 3 && at[0] == 17 { 0.0 } else { w },
    ];
    for case in winograd_cases() {
        filters.into_iter().for_each(|filters| Case { values: [input, filters], ..case.clone() }.check_by("Winograd"));
    }
}

#[test]
fn awkward_filters_are_summed_directly() {
    let count: Values = |_, x| (x * 4.0).floor().max(0.0);
    let cases: [(Values, bool); 7] = [
        (|_, _| 1.0, true),
        (|_, w| (w * 300.0).round() / 256.0, true),
        (|at, w| if at[at.len() - 2] == 2 { 0.0 } else { w }, false),
        (|at, w| if at[0] % 2 == at[at.len() - 1] % 2 { w } else { 0.0 }, false),
        (|at, w| if at[0] == 5 && at[at.len() - 2] == 0 { w * 1e12 } else { w }, false),
        (|at, w| if at[0] == 5 && at[at.len() - 1] == 1 { f32::INFINITY } else { w }, false),
        (|_, w| w * 1e35, false),
    ];
    for (filters, is_exact) in cases {
        for case in winograd_cases().into_iter().step_by(5) {
            assert!(!Case { values: [count, filters], is_exact, ..case }.check().contains("Winograd"));
        }
    }
    Case::new(&[(13, 3, 1, 1, 3, 1), (19, 3, 1, 1, 1, 4)], [19, 33]).check_by("indirect");
}
