//! The vendor's library as a candidate for products, and the choice among candidates.

use frit_compiler::{Precision, Report};
use frit_gpu::backend::Selection;
use frit_gpu::cache::{CacheOptions, DiskCache};
use frit_gpu::simulator::Simulator;
use frit_gpu::{Capabilities, Gpu};
use frit_ir::{Binary, DType, Limits, Op, Tensor, Unary};

use crate::harness::{Case, assert_ran, backend, load};

/// Checks it with the library offered for any size, and gives the reports unless the GPU has no library.
fn check(case: &Case) -> Vec<Report> {
    let has_library = std::cell::Cell::new(false);
    let reports = case.check_on_tensor_cores(|device| {
        device.library_gemms = device.library_gemms.and(Some(0));
        has_library.set(device.library_gemms.is_some());
    });
    if has_library.get() { reports } else { Vec::new() }
}

#[test]
fn a_bias_and_a_residual_are_fused_and_other_work_follows() {
    for (precision, tolerance, open) in [(Precision::F32, 2e-5, &[][..]), (Precision::F16, 4e-3, &[0])] {
        let mut case = Case::new();
        (case.precision, case.tolerance) = (precision, tolerance);
        let x = case.open(DType::F32, &[11, 24], open);
        let [first, second, third] = [[24, 40], [40, 40], [40, 16]].map(|shape| case.input(&shape));
        let (bias, g) = (case.weight(&[40]), &mut case.graph);
        // Computed factors are stored in the lower precision, and are not joined into one kernel as small weights are.
        let [first, second, third] = [first, second, third].map(|factor| g.unary(Unary::Sin, factor).unwrap());
        let hidden = g.matmul(x, first).and_then(|product| g.unary(Unary::Tanh, product)).unwrap();
        let biased = g.matmul(hidden, second).and_then(|product| g.binary(Binary::Add, product, bias)).unwrap();
        let sum = g.binary(Binary::Add, biased, hidden).unwrap();
        case.add(Op::MatMul, &[sum, third]);
        let reports = check(&case);
        assert_ran(&reports, "suggestion 1");
        let mut sums =
            reports.iter().flat_map(|report| &report.steps).filter(|step| step.operation.contains("add(add"));
        assert!(reports.is_empty() || sums.any(|step| step.kernel.ends_with("suggestion 1")), "no sum is fused");
    }
}

#[test]
fn sums_beyond_f16_reach_the_epilogue() {
    let mut case = Case::new();
    (case.precision, case.tolerance) = (Precision::F16, 4e-3);
    let [x, w] = [(); 2].map(|()| case.given(Tensor::new(&[16, 16], vec![-100f32; 256]).unwrap(), &[]));
    let g = &mut case.graph;
    let [x, w] = [x, w].map(|factor| g.unary(Unary::Abs, factor).unwrap());
    let root = g.matmul(x, w).and_then(|product| g.unary(Unary::Sqrt, product)).unwrap();
    case.keep_in_memory(root);
    assert_ran(&check(&case), "suggestion 1");
}

#[test]
fn batches_and_transposed_factors() {
    let mut case = Case::new();
    let [a, b, c] = [&[3, 12, 20][..], &[3, 8, 12], &[1, 20, 28]].map(|shape| case.input(shape));
    let [turned_a, turned_b] = [a, b].map(|factor| case.graph.transpose(factor, &[0, 2, 1]).unwrap());
    case.add(Op::MatMul, &[turned_a, turned_b]);
    case.add(Op::MatMul, &[b, a]);
    case.add(Op::MatMul, &[a, c]);
    assert_ran(&check(&case), "suggestion 2");
}

#[test]
fn tf32_and_bf16() {
    for (precision, tolerance) in [(Precision::Tf32, 2e-3), (Precision::Bf16, 2e-2)] {
        let mut case = Case::new();
        (case.precision, case.tolerance) = (precision, tolerance);
        let (x, w) = (case.input(&[9, 16]), case.weight(&[16, 24]));
        let hidden = case.graph.unary(Unary::Tanh, x).unwrap();
        case.add(Op::MatMul, &[hidden, w]);
        assert_ran(&check(&case), "suggestion 3");
    }
}

/// Loads a product on a new simulated device, and runs it at each number of rows. Gives the kernels that it took, and
/// the files in the cache after each run.
fn session(disk: &DiskCache, selection: Selection, open: &[usize], rows: &[usize]) -> (u64, Vec<usize>) {
    let mut case = Case::new();
    let (x, w) = (case.open(DType::F32, &[rows[0], 8], open), case.weight(&[8, 8]));
    let y = case.graph.matmul(x, w).and_then(|product| case.graph.unary(Unary::Tanh, product)).unwrap();
    case.output(y);
    let gpu = Gpu::new(Box::new(Simulator::default()), CacheOptions { disk: Some(disk.clone()), ..Default::default() });
    let capabilities = Capabilities { library_gemms: Some(0), ..gpu.capabilities().clone() };
    let mut runner = load(&backend(&gpu, Precision::F32).posing_as(capabilities).selecting(selection), &case.graph);
    let loaded = disk.usage().unwrap().entries;
    let run = |&rows: &usize| {
        case.inputs[0] = case.random(DType::F32, &[rows, 8]);
        assert!(case.run(&mut *runner).unwrap() == case.run(&mut *runner).unwrap(), "a choice changes the bits");
        disk.usage().unwrap().entries - loaded
    };
    let choices = rows.iter().map(run).collect();
    (gpu.cache_statistics().misses + gpu.cache_statistics().disk_hits, choices)
}

#[test]
fn a_candidate_that_needs_more_memory_than_the_limit_is_passed_over() {
    let mut case = Case::new();
    let (x, w) = (case.input(&[6, 8]), case.weight(&[8, 8]));
    case.add(Op::MatMul, &[x, w]);
    let gpu = Gpu::new(Box::new(Simulator::default()), CacheOptions { disk: None, ..Default::default() });
    let capabilities = Capabilities { library_gemms: Some(0), ..gpu.capabilities().clone() };
    let mut runner = load(&backend(&gpu, Precision::F32).posing_as(capabilities), &case.graph);
    let limits = Limits { memory: Some(1 << 16), ..Limits::default() };
    let report = runner.inspect(&|position| (&case.inputs[position]).into(), 0, &limits).unwrap();
    assert!(report.scratch_bytes < 1 << 16 && runner.memory() < 1 << 16);
}

#[test]
fn a_choice_is_made_once_and_kept_between_processes() {
    let folder = tempfile::tempdir().unwrap();
    let disk = DiskCache::new(folder.path(), 1 << 20);
    let (first_only, no_choices) = session(&disk, Selection::First, &[], &[6]);
    let (all, new_choices) = session(&disk, Selection::Fastest, &[], &[6]);
    let (winner, known_choices) = session(&disk, Selection::Fastest, &[], &[6]);
    assert_eq!([no_choices, new_choices, known_choices], [[0], [1], [0]]);
    assert!(first_only < all && winner < all, "{first_only}, {winner} and {all} kernels");

    assert_eq!(session(&disk, Selection::Fastest, &[0], &[5, 8, 7, 9, 16, 6]).1, [1, 1, 1, 2, 2, 2]);
    assert_eq!(session(&disk, Selection::Fastest, &[0], &[6, 11]).1, [0, 0]);
}

#[test]
fn a_run_goes_on_without_what_the_driver_refuses() {
    let mut case = Case::new();
    let [x, first, second] = [[16, 24], [24, 40], [40, 16]].map(|shape| case.input(&shape));
    // Steps that write over their inputs would give other results if they ran twice.
    let g = &mut case.graph;
    let x = g.unary(Unary::Sin, x).and_then(|x| g.softmax(x, 1)).unwrap();
    let hidden = g.matmul(x, first).and_then(|product| g.softmax(product, 1)).unwrap();
    case.add(Op::MatMul, &[hidden, second]);
    let outputs = |simulator: Simulator, selection: Selection| {
        let gpu = Gpu::new(Box::new(simulator), CacheOptions { disk: None, ..Default::default() });
        let capabilities = Capabilities { library_gemms: Some(0), ..gpu.capabilities().clone() };
        let mut runner = load(&backend(&gpu, Precision::F32).posing_as(capabilities).selecting(selection), &case.graph);
        [(); 4].map(|()| case.run(&mut *runner).unwrap())
    };
    let expected = outputs(Simulator::default(), Selection::First);
    // The last candidate is the library's.
    for selection in [Selection::Nth(usize::MAX), Selection::Fastest] {
        assert!(outputs(Simulator::refusing(), selection) == expected, "{selection:?}");
    }
}
