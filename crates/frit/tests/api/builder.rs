use frit::{DType, Graph, Operator, PadMode, Reduce, Result, Tensor, Value, Window};

use crate::on_cpu;

/// The shape and the elements of what `build` makes of the numbers 1, 2, 3, ... in `shape`.
fn apply(shape: &[usize], build: impl FnOnce(&mut Graph, Value) -> Result<Value>) -> Result<(Vec<usize>, Vec<f32>)> {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, shape.iter().map(|&length| length.into()).collect::<Vec<_>>())?;
    build(&mut g, x).and_then(|y| g.cast(y, DType::F32)).and_then(|y| g.output("y", y))?;
    let numbers = Tensor::new(shape, (1..=shape.iter().product()).map(|number: usize| number as f32).collect())?;
    let outputs = on_cpu(&g).session().run([("x", numbers)])?;
    Ok((outputs["y"].shape().to_vec(), outputs["y"].values()?.to_vec()))
}

#[test]
fn shapes_and_indices_follow_numpy() {
    assert_eq!(
        apply(&[2, 2], |g, x| g.reshape(x, [(-1).into(), 4.into()])),
        Ok((vec![1, 4], vec![1.0, 2.0, 3.0, 4.0]))
    );
    assert_eq!(apply(&[2, 3], |g, x| g.slice(x, -1, 1, 1)), Ok((vec![2, 1], vec![2.0, 5.0])));
    assert_eq!(apply(&[3], |g, x| g.pad(x, 0, 1, 0, PadMode::Reflect)), Ok((vec![4], vec![2.0, 1.0, 2.0, 3.0])));
    assert_eq!(apply(&[3], |g, x| g.cumsum(x, 0).and_then(|x| g.reverse(x, 0))), Ok((vec![3], vec![6.0, 3.0, 1.0])));
    assert_eq!(apply(&[4], |g, x| g.top_k_indices(x, 0, 2)), Ok((vec![2], vec![3.0, 2.0])));
    let above_two = |g: &mut Graph, x| {
        let mask = g.scalar(2f32).and_then(|two| g.less(two, x))?;
        g.nonzero(mask).and_then(|positions| g.gather(x, positions, 0))
    };
    assert_eq!(apply(&[4], above_two), Ok((vec![2], vec![3.0, 4.0])));
}

#[test]
fn windows_slide_as_in_pytorch() {
    let layer = |transposed: bool| {
        move |g: &mut Graph, x| {
            let (weights, bias) =
                (g.constant(Tensor::new(&[1, 1, 2], vec![1f32, 10.0])?)?, g.fill(0.5f32, [1.into()])?);
            let apply = if transposed { Graph::conv_transpose } else { Graph::conv };
            apply(g, x, weights, Some(bias), &Window::default().with_strides(&[2]))
        }
    };
    assert_eq!(apply(&[1, 1, 4], layer(false)), Ok((vec![1, 1, 2], vec![21.5, 43.5])));
    assert_eq!(apply(&[1, 1, 2], layer(true)), Ok((vec![1, 1, 4], vec![1.5, 10.5, 2.5, 20.5])));
    let mean = |g: &mut Graph, x| g.pool(x, &[2], &Window::default().with_pads(&[(1, 0)]), Reduce::Mean);
    assert_eq!(apply(&[1, 1, 3], mean), Ok((vec![1, 1, 3], vec![1.0, 1.5, 2.5])));
}

#[test]
fn a_custom_operator_may_choose_its_length() {
    let evens = Operator::new("evens", |inputs| {
        let evens: Vec<f32> = inputs[0].values::<f32>()?.iter().copied().filter(|x| x % 2.0 == 0.0).collect();
        Ok(vec![Tensor::new(&[evens.len()], evens)?])
    });
    let negated =
        |operator: Operator| apply(&[5], |g, x| g.custom(&operator, &[x]).and_then(|outputs| g.neg(outputs[0])));
    assert_eq!(negated(evens.clone().with_output(DType::F32, [None])), Ok((vec![2], vec![-2.0, -4.0])));
    let error = negated(evens.with_output(DType::F32, [frit::Dim::from(5)])).unwrap_err();
    assert_eq!(error.to_string(), "evens: output 0: the shape is [2], but must be [5]");
}

#[test]
fn a_bad_node_is_refused_where_it_is_made() {
    let message = |build: fn(&mut Graph, Value) -> Result<Value>| apply(&[2, 3], build).unwrap_err().to_string();
    assert_eq!(
        message(|g, x| g.matmul(x, x)),
        "matmul of [f32[2, 3], f32[2, 3]]: cannot multiply [2, 3] by [2, 3] (3 is not 2)"
    );
    assert_eq!(message(|g, x| g.softmax(x, -3)), "f32[2, 3] has no axis -3");
    assert_eq!(
        message(|g, x| g.scalar(1i32).and_then(|one| g.add(x, one))),
        "add needs operands of one type, not f32 and i32"
    );
    assert_eq!(message(|_, x| Graph::new().relu(x)), "a value belongs to another graph");
}
