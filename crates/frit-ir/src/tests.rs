//! The builder, the type rules and the text form.

use expect_test::expect;

use crate::*;

fn input(graph: &mut Graph, dtype: DType, shape: &str) -> Value {
    let dim = |word: &str| word.parse::<i64>().map_or_else(|_| Dim::from(word), Dim::from);
    let name = format!("x{}", graph.inputs().len());
    graph.input(name, TensorType::new(dtype, shape.split_whitespace().map(dim))).unwrap()
}

/// The type that `op` gives for inputs of these types, with its checks, or the error.
fn rule(op: Op, inputs: &[(DType, &str)]) -> String {
    let mut graph = Graph::new();
    let inputs: Vec<_> = inputs.iter().map(|&(dtype, shape)| input(&mut graph, dtype, shape)).collect();
    match graph.apply(op, &inputs) {
        Ok(value) => {
            let checks =
                graph.checks().iter().map(|check| format!(" if {} {:?} {}", check.left, check.relation, check.right));
            format!("{}{}\n", graph.ty(value), checks.collect::<String>())
        }
        Err(error) => {
            assert_eq!(
                (graph.nodes().len(), graph.checks().len()),
                (inputs.len(), 0),
                "a refused node leaves no trace"
            );
            format!("{error:?}\n")
        }
    }
}

#[test]
fn type_rules_give_shapes_and_checks() {
    use DType::*;
    let strided = Window { strides: vec![2], dilations: vec![1], pads: vec![(Dim::ONE, Dim::ONE)] };
    let attention = Op::Attention(crate::Attention { has_bias: true, ..crate::Attention::new(1.0) });
    let lines = [
        rule(Op::MatMul, &[(F32, "b m 8"), (F32, "1 k 4")]),
        rule(Op::Concat(1), &[(F32, "b past"), (F32, "b 1")]),
        rule(Op::Slice { axis: 0, start: Dim::ZERO, len: "n".into(), step: 1 }, &[(F32, "512")]),
        rule(Op::Gather(0), &[(F16, "100 8"), (I64, "b n")]),
        rule(Op::Conv { window: strided.clone(), groups: 2 }, &[(F32, "b n 4"), (F32, "6 3 2")]),
        rule(Op::ConvTranspose { window: strided, groups: 2 }, &[(F32, "b n 4"), (F32, "4 3 3")]),
        rule(attention, &[(F32, "b m 8"), (F32, "b n 8"), (F32, "b n 4"), (F32, "1 1 n")]),
        rule(Op::TopK { axis: 0, k: 3.into(), largest: true }, &[(F32, "n")]),
        rule(Op::SegmentReduce(Reduction::Sum), &[(F32, "e 8"), (I64, "5")]),
    ];
    expect![[r#"
        f32[b, m, 4] if 8 Equal k
        f32[b, past+1]
        f32[n] if n AtMost 512
        f16[b, n, 8]
        f32[b, div(n+1, 2), 6]
        f32[b, 2*n-1, 6]
        f32[b, m, 4]
        i64[3] if 3 AtMost n
        f32[4, 8]
    "#]]
    .assert_eq(&lines.concat());
}

#[test]
fn type_rules_name_what_is_wrong() {
    use DType::*;
    let lines = [
        rule(Op::MatMul, &[(F32, "2 3"), (F32, "4 5")]),
        rule(Op::MatMul, &[(F32, "2 3"), (F16, "3 5")]),
        rule(Op::MatMul, &[(F32, "2 3")]),
        rule(Op::Reshape(vec![5.into()]), &[(F32, "2 3")]),
        rule(Op::Transpose(vec![0, 0]), &[(F32, "2 3")]),
        rule(Op::Concat(0), &[(F32, "1 n 2"), (F32, "1 m 3")]),
        rule(Op::Gather(0), &[(F32, "2"), (F32, "2")]),
        rule(Op::Softmax { axis: 1, log: false }, &[(F32, "2")]),
        rule(Op::Reduce { kind: Reduction::Sum, axes: vec![0] }, &[(Bool, "2")]),
        rule(Op::Broadcast(vec![(1i64 << 40).into(); 2]), &[(F32, "1 1")]),
    ];
    expect![[r#"
        matmul of [f32[2, 3], f32[4, 5]]: cannot multiply [2, 3] by [4, 5] (3 is not 4) (Shape)
        matmul of [f32[2, 3], f16[3, 5]]: the operands' element types differ (Invalid)
        matmul of [f32[2, 3]]: matmul does not take 1 inputs (Invalid)
        reshape of [f32[2, 3]]: cannot reshape [2, 3] to [5] (6 is not 5) (Shape)
        transpose of [f32[2, 3]]: [0, 0] is not an order of 2 axes (Invalid)
        concat of [f32[1, n, 2], f32[1, m, 3]]: cannot join f32[1, n, 2] and f32[1, m, 3] along axis 0 (2 is not 3) (Shape)
        gather of [f32[2], f32[2]]: indices must be i32 or i64, not f32 (Invalid)
        softmax of [f32[2]]: f32[2] has no axis 1 (Invalid)
        reduce of [bool[2]]: add does not take bool (Invalid)
        broadcast of [f32[1, 1]]: the size of f32[1099511627776, 1099511627776] overflows (Shape)
    "#]].assert_eq(&lines.concat());
}

#[test]
fn the_builder_broadcasts_as_numpy_does() {
    let mut graph = Graph::new();
    let (x, w, bias) = (
        input(&mut graph, DType::F32, "b n 8"),
        input(&mut graph, DType::F32, "8"),
        input(&mut graph, DType::F32, "m"),
    );
    let product = graph.matmul(x, w).unwrap();
    let y = graph
        .map(&[product, bias], |e, args| {
            let sum = e.add(args[0], args[1])?;
            let gate = e.unary(Unary::Sigmoid, sum)?;
            e.mul(sum, gate)
        })
        .unwrap();
    graph.output("y\n", y);
    graph.verify().unwrap();
    expect![[r#"
        %0: f32[b, n, 8] = input "x0"
        %1: f32[8] = input "x1"
        %2: f32[m] = input "x2"
        %3: f32[8, 1] = reshape (%1)
        %4: f32[1, 8, 1] = reshape (%3)
        %5: f32[b, n, 1] = matmul (%0, %4)
        %6: f32[b, n] = reshape (%5)
        %7: f32[1, m] = reshape (%2)
        %8: f32[b, m] = map {t2 = add($0, $1); mul(t2, sigmoid(t2))} (%6, %7)
        check n == m
        output "y\n" = %8
    "#]]
    .assert_eq(&graph.to_string());
}

#[test]
fn shorthands_that_change_nothing_add_nothing() {
    let mut graph = Graph::new();
    let x = input(&mut graph, DType::F32, "n 3");
    let shape = graph.shape(x).to_vec();
    let same = [
        graph.reshape(x, &shape),
        graph.broadcast(x, &shape),
        graph.transpose(x, &[0, 1]),
        graph.cast(x, DType::F32),
        graph.slice(x, 1, 0, 3),
        graph.concat(&[x], 0),
        graph.reduce(Reduction::Sum, x, &[]),
    ];
    assert!(same.into_iter().all(|value| value == Ok(x)));
    assert_eq!(graph.nodes().len(), 1);
}

#[test]
fn only_flexible_broadcasting_lets_a_symbol_turn_out_to_be_one() {
    for flexible in [false, true] {
        let mut graph = Graph::new();
        graph.set_flexible_broadcast(flexible);
        let (a, b) = (input(&mut graph, DType::I32, "n"), input(&mut graph, DType::I32, "m"));
        let sum = graph.binary(Binary::Add, a, b).unwrap();
        graph.output("sum", sum);
        let result =
            eval::evaluate(&graph, &[Tensor::vector(vec![10]), Tensor::vector(vec![1, 2])], &Limits::default());
        let wanted = if flexible { Ok(vec![Tensor::vector(vec![11, 12])]) } else { Err(ErrorKind::Shape) };
        assert_eq!(result.map_err(|error| error.kind()), wanted);
    }
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let mut graph = Graph::new();
    let mut x = input(&mut graph, DType::I32, "1");
    for _ in 0..20_001 {
        x = graph.unary(Unary::Neg, x).unwrap();
    }
    graph.output("y", x);
    graph.verify().unwrap();
    assert_eq!(graph.node_signatures().len(), 20_002);
    assert_eq!(
        eval::evaluate(&graph, &[Tensor::vector(vec![1])], &Limits::default()).unwrap(),
        [Tensor::vector(vec![-1])]
    );
}

#[test]
fn large_tensors_start_on_a_cache_line() {
    for count in 256..280 {
        let mut tensor = Tensor::zeros(DType::F32, &[count], &Limits::default()).unwrap();
        let bytes = tensor.bytes_mut().unwrap();
        assert_eq!((bytes.as_ptr().addr() % 64, bytes.len()), (0, 4 * count));
    }
}
