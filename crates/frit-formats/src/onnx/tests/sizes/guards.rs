//! Guesses, their guards, and how many specializations a model takes.

use super::super::*;

/// The outputs of each run as text, and the number of graphs that they took between them.
fn run_all(text: &str, runs: impl IntoIterator<Item = Vec<Tensor>>) -> (Vec<String>, usize) {
    let (model, mut compiled) = (model(text), HashSet::new());
    let run = |inputs: Vec<Tensor>| {
        let values: Vec<_> = inputs.into_iter().map(OnnxValue::from).collect();
        let outputs = run_noting(&model, &values, &mut compiled).unwrap().0;
        outputs.iter().flat_map(OnnxValue::tensors).map(|tensor| format!("{tensor:?}")).collect::<Vec<_>>().join(" ")
    };
    (runs.into_iter().map(run).collect(), compiled.len())
}

fn vector(values: &[i64]) -> Tensor {
    Tensor::vector(values.to_vec())
}

/// PyTorch's `squeeze(axis)` of `x` as `y`.
fn squeeze_if_one(x: &str, axis: usize, y: &str) -> String {
    format!(
        "{y}s = Shape {x} start={axis} end={} ; {y}c = Equal {y}s [1] ;
         {y} = If {y}c then_branch= -> {y}t {{ {y}t = Squeeze {x} [{axis}] ; }} else_branch= -> {x} {{ }} ;",
        axis + 1
    )
}

#[test]
fn a_length_that_broadcasts_pins_no_other() {
    for (name, wanted) in [(None, 2), (Some("length"), 3)] {
        let axis = |feature: usize| name.map_or(format!("n{feature}"), str::to_owned);
        let ports: String = (0..12).map(|at| format!("f{at}:i64[{}] ", axis(at))).collect();
        let features: String = (0..12).map(|at| format!("f{at} ")).collect();
        let text = format!(
            "user:i64[users] items:i64[items] {ports} -> y {{ all = Concat {features} axis=0 ; count = Size all ;
                 pairs = Add user items ; y = Add pairs count ; }}"
        );
        let feature_lengths = |request: usize| (0..12).map(move |at| (request * 2_654_435_761) >> (2 * at) & 3);
        let request = |request| {
            let features = feature_lengths(request).map(|length| counting(&[length]));
            [vector(&[100]), counting(&[2 + request % 3])].into_iter().chain(features).collect()
        };
        let (outputs, compilations) = run_all(&text, (1..40).map(request));
        assert_eq!(compilations, wanted);
        for (request, output) in (1..).zip(outputs) {
            let first = 100 + feature_lengths(request).sum::<usize>() as i64;
            assert_eq!(output, format!("{:?}", Tensor::vector((first..).take(2 + request % 3).collect())));
        }
    }
}

#[test]
fn a_count_that_broadcasts_pins_no_length() {
    let text = "a:i64[n] -> y { at = NonZero a ; y = Add at [10,20] ; }";
    let (outputs, compilations) = run_all(text, [&[1][..], &[0, 1], &[0, 0, 1]].map(|a| vec![vector(a)]));
    assert_eq!(outputs, ["i64[1, 2] {10, 20}", "i64[1, 2] {11, 21}", "i64[1, 2] {12, 22}"]);
    assert_eq!(compilations, 2);
}

#[test]
fn a_guess_that_the_rest_of_the_model_refutes_is_revised() {
    let text = format!(
        "x:i64[b,t] z:i64[b,u] -> y {{ {} {} m = Transpose p perm=[0] ; n = Transpose q perm=[0] ; y = Add m n ; }}",
        squeeze_if_one("x", 1, "p"),
        squeeze_if_one("z", 1, "q")
    );
    assert_eq!(run_unpinned(&text, &[counting(&[3, 1]), counting(&[3, 1])]), "i64[3] {0, 2, 4}");
    let error = run_values(&model(&text), &[counting(&[3, 2]).into(), counting(&[3, 1]).into()]).unwrap_err();
    assert!(error.to_string().contains("Transpose"), "{error}");
}

#[test]
fn guesses_are_revised_inside_both_sides_of_a_branch() {
    let side = |y: &str, function: &str| {
        format!("-> {y}r {{ {} {y}m = Transpose {y} perm=[0] ; {y}r = {function} {y}m ; }}", squeeze_if_one("x", 1, y))
    };
    let text = format!(
        "c:bool[] x:i64[b,t] -> y {{ y = If c then_branch= {} else_branch= {} ; }}",
        side("p", "Neg"),
        side("q", "Abs")
    );
    for (flag, wanted) in [(true, "i64[2] {0, -1}"), (false, "i64[2] {0, 1}")] {
        assert_eq!(run_unpinned(&text, &[Tensor::scalar(flag), counting(&[2, 1])]), wanted);
    }
}

#[test]
fn a_branch_on_a_length_takes_one_graph_for_each_side() {
    let text = "x:i64[n] -> y { n = Size x ; c = Less n 9 ;
                    y = If c then_branch= -> n { } else_branch= -> t { t = Shape x ; } ; }";
    let (outputs, compilations) = run_all(text, [3, 4, 5, 9].map(|length| vec![counting(&[length])]));
    assert_eq!(outputs, ["i64[] {3}", "i64[] {4}", "i64[] {5}", "i64[1] {9}"]);
    assert_eq!(compilations, 2);
}

#[test]
fn each_wrong_guess_about_data_costs_one_graph() {
    let outputs: String = (0..10).map(|class| format!("y{class} ")).collect();
    let node =
        |class| format!("m{class} = Equal x {class} ; a{class} = NonZero m{class} ; y{class} = Squeeze a{class} ; ");
    let text = format!("x:i64[n] -> {outputs} {{ {} }}", (0..10).map(node).collect::<String>());
    let (outputs, compilations) = run_all(&text, [vec![vector(&[9, 0, 7, 0, 5])]]);
    let none = "i64[0] {}";
    let wanted = ["i64[2] {1, 3}", none, none, none, none, "i64[] {4}", none, "i64[] {2}", none, "i64[] {0}"];
    assert_eq!((&outputs[0], compilations), (&wanted.join(" "), 4));
}

#[test]
fn data_decides_each_axis_of_a_squeeze() {
    let nodes = "r = Cast a to=9 ; c = Cast b to=9 ; some = Compress x r axis=0 ; fewer = Compress some c axis=1 ;
                 y = Squeeze fewer ;";
    let plain = format!("x:i64[2,2] a:i64[2] b:i64[2] -> y {{ {nodes} }}");
    let looped =
        format!("x:i64[2,2] a:i64[2] b:i64[2] -> z {{ z = Loop 2 _ 0 body= i go old -> go y {{ {nodes} }} ; }}");
    for text in [plain, looped] {
        let masks = [([1, 1], [1, 1]), ([0, 1], [1, 1]), ([1, 1], [0, 1]), ([0, 1], [1, 0]), ([0, 0], [1, 0])];
        let (outputs, _) = run_all(&text, masks.map(|(a, b)| vec![counting(&[2, 2]), vector(&a), vector(&b)]));
        assert_eq!(outputs, ["i64[2, 2] {0, 1, 2, 3}", "i64[2] {2, 3}", "i64[2] {1, 3}", "i64[] {2}", "i64[0] {}"]);
    }
}

#[test]
fn a_rank_may_differ_between_iterations_of_one_graph() {
    let keep = "row = Gather x i ; mask = Cast row to=9 ; kept = Compress row mask axis=0 ;";
    let measure = "shape = Shape y ; rank = Size shape ; sum = ReduceSum y keepdims=0 ;";
    for squeeze in ["y = Squeeze kept ;".to_owned(), squeeze_if_one("kept", 0, "y"), "y = drop kept ;".to_owned()] {
        let text = format!(
            "x:i64[n,2] -> ranks sums {{ n = Shape x end=1 ;
                 ranks sums = Loop n _ body= i go -> go rank sum {{ {keep} {squeeze} {measure} }} ; }}
             function drop a -> b {{ b = Squeeze a ; }}"
        );
        let x = Tensor::new(&[4, 2], vec![1i64, 2, 0, 5, 0, 0, 7, 0]).unwrap();
        assert_eq!(run_unpinned(&text, &[x]), "i64[4] {1, 0, 1, 0} i64[4] {3, 5, 0, 7}");
    }
}

#[test]
fn a_carried_value_and_the_condition_may_gain_axes() {
    let text = "n:i64[] x:i64[1,1] -> y { y = Loop n true 0 body= i go total -> again next {
                    again = Less total 5 ; next = Add total x ; } ; }";
    let x = Tensor::new(&[1, 1], vec![2i64]).unwrap();
    let (outputs, compilations) = run_all(text, [0i64, 1, 2, 9999].map(|n| vec![Tensor::scalar(n), x.clone()]));
    assert_eq!(outputs, ["i64[] {0}", "i64[1, 1] {2}", "i64[1, 1] {4}", "i64[1, 1] {8}"]);
    assert_eq!(compilations, 2);
}

#[test]
fn a_carried_value_may_go_back_and_forth_between_ranks() {
    let text = "n:i64[] -> y { y = Loop n _ 3 body= i go x -> go next { s = Shape x ; r = Size s ; c = Equal r 0 ;
                    next = If c then_branch= -> u { u = Unsqueeze x [0] ; } else_branch= -> v { v = Squeeze x [0] ; } ; } ; }";
    let (outputs, compilations) = run_all(text, [5i64, 6, 7].map(|n| vec![Tensor::scalar(n)]));
    assert_eq!(outputs, ["i64[1] {3}", "i64[] {3}", "i64[1] {3}"]);
    assert_eq!(compilations, 2);
}

#[test]
fn data_may_decide_the_length_of_a_shape_or_pick_among_ranks() {
    let text = "s:i64[n] -> y { m = Cast s to=9 ; shape = Compress s m ; y = Expand 7 shape ; }";
    let (outputs, _) = run_all(text, [&[1, 0, 2][..], &[0, 0, 2], &[1; 7]].map(|s| vec![vector(s)]));
    assert_eq!(outputs, ["i64[1, 2] {7, 7}", "i64[2] {7, 7}", "i64[1, 1, 1, 1, 1, 1, 1] {7}"]);

    let text = "x:i64[n] -> y { all = SequenceConstruct x 5 ; at = ReduceMax x keepdims=0 ; y = SequenceAt all at ; }";
    let (outputs, _) = run_all(text, [&[0, 0][..], &[0, 1]].map(|x| vec![vector(x)]));
    assert_eq!(outputs, ["i64[2] {0, 0}", "i64[] {5}"]);
}
