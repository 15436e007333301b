//! Shape arithmetic, and what is pinned when it does not suffice.

mod guards;
mod operators;

use frit_ir::Op;

use super::*;
use crate::onnx::AxisGuards;

/// The type of the first output, which must follow from the inputs' shapes alone.
fn symbolic_type(text: &str) -> String {
    let graph = import(text).unwrap().graph;
    assert!(graph.nodes().all(|node| !matches!(node.op, Op::ReadSizes(_))), "{graph}");
    graph.ty(graph.outputs()[0].value).to_string()
}

#[test]
fn shape_chains_become_symbolic_sizes() {
    for (nodes, shape) in [
        ("b = Gather s 0 ; u = Unsqueeze b [0] ; t = Concat u [-1,2] axis=0 ; y = Reshape x t ;", "[b, 4*n, 2]"),
        ("p = ReduceProd s ; y = Reshape x p ;", "[8*b*n]"),
        ("c = Cast s to=6 ; d = Add c c ; t = Cast d to=7 ; y = ConstantOfShape t ;", "[2*b, 2*n, 16]"),
        ("t = Concat [-1] s axis=0 ; e = Equal t -1 ; w = Where e 1 t ; y = Expand 1.0 w ;", "[1, b, n, 8]"),
        ("t = ScatterND s [0] 5 ; y = ConstantOfShape t ;", "[5, n, 8]"),
        (
            "f = Cast s to=1 ; m = Mul f 1.5 ; t = Cast m to=7 ; y = ConstantOfShape t ;",
            "[div(3*b, 2), div(3*n, 2), 12]",
        ),
        ("y = Slice x [-1] [9223372036854775807] [1] ;", "[b, 1, 8]"),
        ("y = Slice x [-1] [-9223372036854775807] [1] [-1] ;", "[b, n, 8]"),
    ] {
        assert_eq!(symbolic_type(&format!("x:f32[b,n,8] -> y {{ s = Shape x ; {nodes} }}")), format!("f32{shape}"));
    }
}

/// Each expression of a length must give what the same nodes compute from a tensor that holds it.
#[test]
fn symbolic_arithmetic_equals_that_of_a_run() {
    for nodes in [
        "a = Sub n 7 ; y = Div a 2 ;",
        "a = Sub n 7 ; y = Div a -3 ;",
        "a = Sub n 7 ; b = Add n 1 ; y = Div a b ;",
        "a = Sub n 7 ; y = Mod a 3 ;",
        "a = Sub n 7 ; y = Mod a -3 ;",
        "a = Sub n 7 ; y = Mod a 3 fmod=1 ;",
        "a = Sub n 7 ; b = Abs a ; c = Sign a ; y = Add b c ;",
        "a = Less n 5 ; b = Equal n 9 ; c = Or a b ; d = Not c ; y = Where d n -4 ;",
        "a = GreaterOrEqual n 5 ; b = Cast n to=9 ; c = Xor a b ; y = Cast c to=7 ;",
        "a = Cast n to=1 ; b = Sub a 6.5 ; c = Div b 3.0 ; y = Cast c to=7 ;",
        "a = Cast n to=1 ; b = Div a 7.0 ; c = Ceil b ; d = Mul c 7.0 ; y = Cast d to=7 ;",
        "a = Cast n to=1 ; b = Div a 41.0 ; c = Mul b 41.0 ; y = Cast c to=7 ;",
        "a = Cast n to=1 ; b = Mul a 0.7 ; c = Floor b ; y = Cast c to=7 ;",
        "a = Mul n 50 ; b = Cast a to=3 ; y = Cast b to=7 ;",
        "a = Mul n 1000000000 ; b = Cast a to=6 ; y = Cast b to=7 ;",
    ] {
        for length in 0..12 {
            let (symbolic, _) = run(&format!("x:i64[k] -> y {{ n = Size x ; {nodes} }}"), &[counting(&[length])]);
            let plain = run_unpinned(&format!("n:i64[] -> y {{ {nodes} }}"), &[Tensor::scalar(length as i64)]);
            assert_eq!(symbolic, plain, "{nodes} with {length}");
        }
    }
}

#[test]
fn slices_agree_whether_sizes_are_numbers_symbols_or_data() {
    let bounds = [i64::MIN, -6, -2, -1, 0, 1, 3, 6, i64::MAX];
    for (start, end) in bounds.into_iter().flat_map(|start| bounds.map(|end| (start, end))) {
        for (step, length) in [(1, 0), (1, 2), (2, 7), (-1, 0), (-1, 2), (-3, 7)] {
            let from_front = |bound: i64| if bound < 0 { bound + length } else { bound };
            let (low, high) = if step > 0 { (0, length) } else { (-1, length - 1) };
            let (first, stop) = (from_front(start).max(0).min(high), from_front(end).clamp(low, high));
            let taken = (0..).map(|n| first + n * step).take_while(|at| (stop - at) * step > 0);
            let wanted = format!("{:?}", Tensor::vector(taken.collect()));
            let (x, as_data) = (counting(&[length as usize]), [start, end].map(|bound| Tensor::vector(vec![bound])));
            for axis in [&length.to_string(), "n"] {
                let text = format!("x:i64[{axis}] -> y {{ y = Slice x [{start}] [{end}] [0] [{step}] ; }}");
                assert_eq!(run(&text, std::slice::from_ref(&x)).0, wanted, "{text}");
            }
            let text = format!("x:i64[n] a:i64[1] b:i64[1] -> y {{ y = Slice x a b [0] [{step}] ; }}");
            assert_eq!(run_unpinned(&text, &[&[x][..], &as_data].concat()), wanted, "{start}:{end}:{step} of {length}");
        }
    }
}

#[test]
fn one_position_that_comes_from_data_has_length_one() {
    let text = "x:i64[n] i:i64[1] -> y { j = Add i 1 ; y = Slice x i j ; }";
    let graph = import(text).unwrap().graph;
    assert_eq!(graph.ty(graph.outputs()[0].value).to_string(), "i64[1]");
    for (position, wanted) in [(2i64, "i64[1] {2}"), (-3, "i64[1] {1}"), (-1, "i64[0] {}"), (4, "i64[0] {}")] {
        assert_eq!(run(text, &[counting(&[4]), Tensor::vector(vec![position])]).0, wanted);
    }
}

#[test]
fn a_shape_from_data_keeps_its_special_entries() {
    let text = "x:i64[a,b] s:i64[3] -> t { y = Reshape x s ; t = Shape y ; }";
    for (target, shape) in [([0i64, -1, 2], "{2, 3, 2}"), ([-1, 0, 1], "{2, 6, 1}"), ([1, 4, 3], "{1, 4, 3}")] {
        assert_eq!(
            run_unpinned(text, &[counting(&[2, 6]), Tensor::vector(target.to_vec())]),
            format!("i64[3] {shape}")
        );
    }
    for target in [[5i64, -1, 1], [-2, 3, 2], [-1, -1, 1]] {
        let inputs = [counting(&[2, 6]).into(), Tensor::vector(target.to_vec()).into()];
        assert!(run_values(&model(text), &inputs).unwrap_err().to_string().contains("cannot reshape"));
    }
}

#[test]
fn only_the_inputs_that_decide_the_structure_are_pinned() {
    let text = "x:i64[n,2] k:i64[1] -> y { axes = Neg k ; y = ReduceSum x axes keepdims=0 ; }";
    let (output, needs) = run(text, &[counting(&[3, 2]), Tensor::vector(vec![1i64])]);
    assert_eq!(output, "i64[3] {1, 5, 9}");
    assert_eq!(needs, Needs { values: ["k".to_owned()].into(), ..Needs::default() });

    let (output, needs) = run("s:i64[r] -> y { y = Expand 7 s ; }", &[Tensor::vector(vec![1i64, 2])]);
    assert_eq!((&*output, needs), ("i64[1, 2] {7, 7}", lengths(&[("s", 0)])));
}

#[test]
fn an_unknown_rank_is_pinned_but_its_lengths_are_not() {
    let model = model("x:i64 -> y { y = Transpose x ; }");
    let pins = |shape: &[usize]| model.pins(&Needs::default(), &[("x", &counting(shape).into())]).unwrap();
    assert_eq!(pins(&[2, 3]), pins(&[4, 5]));
    assert_ne!(pins(&[2, 3]), pins(&[6]));
    assert_eq!(run_values(&model, &[counting(&[1, 3]).into()]).unwrap().0, [counting(&[3, 1]).into()]);
}

#[test]
fn a_length_of_one_broadcasts_whatever_it_is_called() {
    for text in ["a:i64[n] b:i64[m] -> y { y = Add a b ; }", "a:i64[n] b:i64[n] -> y { y = Add a b ; }"] {
        let (output, needs) = run(text, &[counting(&[3]), Tensor::vector(vec![10i64])]);
        assert_eq!(
            (&*output, needs.axes, needs.lengths),
            ("i64[3] {10, 11, 12}", AxisGuards::None, lengths(&[("b", 0)]).lengths)
        );
    }
    let text = "a:i64[n] -> y { at = NonZero a ; y = Add at [10,20] ; }";
    assert_eq!(run(text, &[counting(&[2])]).0, "i64[1, 2] {11, 21}");
}

#[test]
fn axes_of_one_name_may_differ_without_being_pinned() {
    let (output, needs) = run("a:i64[n] b:i64[n] -> y { y = Concat a b axis=0 ; }", &[counting(&[2]), counting(&[3])]);
    assert_eq!((&*output, needs), ("i64[5] {0, 1, 0, 1, 2}", Needs { separate_axes: true, ..Needs::default() }));
}

#[test]
fn a_count_of_zero_in_a_new_shape_copies_a_length() {
    let text =
        "x:i64[n] -> y { at = NonZero x ; k = Shape at start=1 ; s = Concat k [-1] axis=0 ; y = Reshape at s ; }";
    assert_eq!(run_unpinned(text, &[counting(&[3])]), "i64[2, 1] {1, 2}");
    assert_eq!(run(text, &[counting(&[1])]).0, "i64[1, 0] {}");
}

#[test]
fn an_empty_part_joins_anything() {
    let text = "past:i64[a,b] x:i64[c,d] -> y { y = Concat past x axis=1 ; }";
    assert_eq!(run(text, &[counting(&[1, 0]), counting(&[2, 1])]).0, "i64[2, 1] {0, 1}");
}

#[test]
fn sizes_too_long_to_spell_are_pinned() {
    let text = "x:i64[a,b,c,d,e,f,g,h] -> n { s = Shape x ; t = Add s 1 ; y = ConstantOfShape t ; n = Size y ; }";
    let (output, needs) = run(text, &[counting(&[1; 8])]);
    assert_eq!((&*output, needs.axes), ("i64[] {256}", AxisGuards::All));
}

#[test]
fn squeeze_without_axes_follows_the_lengths() {
    let text = "x:i64[a,b] -> y { y = Squeeze x ; }";
    assert_eq!(run_unpinned(text, &[counting(&[2, 2])]), "i64[2, 2] {0, 1, 2, 3}");
    assert_eq!(run(text, &[counting(&[1, 2])]).0, "i64[2] {0, 1}");
}

#[test]
fn a_huge_constant_is_not_computed_by_the_import() {
    assert_eq!(symbolic_type("-> y { c = ConstantOfShape [1000000,1000000] ; y = Exp c ; }"), "f32[1000000, 1000000]");
}
