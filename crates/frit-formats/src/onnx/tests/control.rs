//! Branches, loops, sequences and optionals.

use frit_ir::Op;

use super::*;
use crate::onnx::AxisGuards;

#[test]
fn a_branch_on_shapes_is_guessed_and_checked() {
    let text = "x:i64[n,2] -> y { s = Shape x end=1 ; c = Equal s [1] ;
                    y = If c then_branch= -> t { t = Squeeze x [0] ; } else_branch= -> x { } ; }";
    assert_eq!(run_unpinned(text, &[counting(&[2, 2])]), "i64[2, 2] {0, 1, 2, 3}");
    let (output, needs) = run(text, &[counting(&[1, 2])]);
    assert_eq!((&*output, needs), ("i64[2] {0, 1}", lengths(&[("x", 0)])));
}

#[test]
fn data_may_decide_ranks() {
    let text = "c:bool[] x:i64[n] -> y z { y = If c then_branch= -> t { t = Size x ; } else_branch= -> x { } ;
                    at = NonZero x ; z = Squeeze at ; }";
    for (flag, length, wanted) in [
        (true, 3, "i64[] {3} i64[2] {1, 2}"),
        (true, 2, "i64[] {2} i64[] {1}"),
        (false, 3, "i64[3] {0, 1, 2} i64[2] {1, 2}"),
        (false, 2, "i64[2] {0, 1} i64[] {1}"),
    ] {
        let (output, needs) = run(text, &[Tensor::scalar(flag), counting(&[length])]);
        assert_eq!((&*output, needs.values.len()), (wanted, 0));
        assert_eq!(needs.axes, AxisGuards::None);
    }
}

#[test]
fn a_branch_that_cannot_work_fails_only_when_taken() {
    let text = "c:bool[] x:i64[3] -> y { y = If c then_branch= -> t { t = Reshape x [2] ; } else_branch= -> x { } ; }";
    assert_eq!(run_unpinned(text, &[Tensor::scalar(false), counting(&[3])]), "i64[3] {0, 1, 2}");
    let error = run_values(&model(text), &[Tensor::scalar(true).into(), counting(&[3]).into()]).unwrap_err();
    assert!(error.to_string().contains("cannot reshape [3] to [2]"), "{error}");
}

#[test]
fn constants_and_sizes_are_not_captured() {
    let text = "c:bool[] x:i64[n] -> y { s = Shape x ; k = Neg [1] ;
                    y = If c then_branch= -> t { t = Expand k s ; } else_branch= -> x { } ; }";
    let graph = import(text).unwrap().graph;
    let branch = graph.nodes().find(|node| matches!(node.op, Op::If { .. })).unwrap();
    assert_eq!((branch.inputs.len(), graph.ty(branch.output()).to_string()), (2, "i64[n]".into()));
}

#[test]
fn a_carried_value_may_grow() {
    let text = "n:i64[] -> all rows { all rows = Loop n _ [] body= i c so_far -> c longer i {
                    u = Unsqueeze i [0] ; longer = Concat so_far u axis=0 ; } ; }";
    assert_eq!(run_unpinned(text, &[Tensor::scalar(3i64)]), "i64[3] {0, 1, 2} i64[3] {0, 1, 2}");
    assert_eq!(run_unpinned(text, &[Tensor::scalar(0i64)]), "i64[0] {} i64[0] {}");
}

#[test]
fn a_loop_that_changes_a_rank_is_written_out() {
    let text = "n:i64[] -> y { y = Loop n true 5 body= i c x -> c deeper { deeper = Unsqueeze x [0] ; } ; }";
    let (output, needs) = run(text, &[Tensor::scalar(3i64)]);
    assert_eq!((&*output, needs.values), ("i64[1, 1, 1] {5}", ["n".to_owned()].into()));
}

#[test]
fn nested_loops_read_values_from_every_level() {
    let text = "n:i64[] k:i64[] -> y { y = Loop n _ 0 body= i c outer -> c total {
                    total = Loop i _ outer body= j d inner -> d more { step = Mul i k ; more = Add inner step ; } ; } ; }";
    assert_eq!(run_unpinned(text, &[Tensor::scalar(4i64), Tensor::scalar(10i64)]), "i64[] {140}");
}

#[test]
fn scan_walks_any_axis_in_either_direction() {
    let text = "x:i64[a,b] -> last all { last all = Scan [0,0] x num_scan_inputs=1
                    scan_input_axes=[1] scan_input_directions=[1] scan_output_axes=[-1] scan_output_directions=[1]
                    body= sum column -> next next { next = Add sum column ; } ; }";
    assert_eq!(run_unpinned(text, &[counting(&[2, 3])]), "i64[2] {3, 12} i64[2, 3] {3, 3, 2, 12, 9, 5}");
}

#[test]
fn a_loop_can_fill_a_sequence_with_tensors_of_different_lengths() {
    let text = "n:i64[] -> joined second count rest { empty = SequenceEmpty dtype=7 ;
                    all = Loop n _ empty body= i c list -> c longer {
                        r = Range 0 i 1 ; longer = SequenceInsert list r 0 ; } ;
                    joined = ConcatFromSequence all axis=0 ; second = SequenceAt all 1 ;
                    count = SequenceLength all ; rest = SequenceErase all 0 ; }";
    assert_eq!(
        run_unpinned(text, &[Tensor::scalar(3i64)]),
        "i64[3] {0, 1, 0} i64[1] {0} i64[] {3} i64[1] {0} i64[0] {}"
    );
    let error = run_values(&model(text), &[Tensor::scalar(1i64).into()]).unwrap_err().to_string();
    assert!(error.contains("position 1 is out of range for a sequence of length 1"), "{error}");
}

#[test]
fn an_axis_of_any_length_splits_into_a_sequence() {
    let text = "x:i64[2,n] -> parts stack { parts = SplitToSequence x 2 axis=1 ;
                    columns = SplitToSequence x axis=1 keepdims=0 ;
                    negated = SequenceMap columns body= column -> m:i64 { m = Neg column ; } ;
                    stack = ConcatFromSequence negated axis=1 new_axis=1 ; }";
    assert_eq!(
        run_unpinned(text, &[counting(&[2, 3])]),
        "i64[2, 2] {0, 1, 3, 4} i64[2, 1] {2, 5} i64[2, 3] {0, -1, -2, -3, -4, -5}"
    );
}

#[test]
fn sequences_and_optionals_cross_the_models_edge() {
    let model = model(
        "c:bool[] given:optional:sequence:i64 -> y:optional:sequence:i64 {
             y = If c then_branch= -> given { } else_branch= -> none { none = Optional ; } ; }",
    );
    let sequence = OnnxValue::Sequence(vec![counting(&[2]), counting(&[1, 1])]);
    let (some, none) = (OnnxValue::Optional(Some(Box::new(sequence))), OnnxValue::Optional(None));
    for (flag, given, wanted) in [(true, &some, &some), (false, &some, &none), (true, &none, &none)] {
        assert_eq!(&run_values(&model, &[Tensor::scalar(flag).into(), given.clone()]).unwrap().0[0], wanted);
    }
}
