use std::time::Duration;

use frit::{CancelToken, DType, Device, ErrorKind, Graph, Model, Profile, Tensor};

use crate::{encoder, ids, on_cpu, random};

#[test]
fn wrong_inputs_are_named_and_the_session_goes_on() {
    let mut session = on_cpu(&encoder()).session();
    let expected = session.run([("ids", ids(2, 5))]).unwrap();
    let beyond = Tensor::new(&[1, 2], vec![3i64, 50]).unwrap();
    for (inputs, message) in [
        (vec![], "input \"ids\" is missing; it must be i64[batch, tokens]"),
        (vec![("id", ids(1, 1))], "the model has no input \"id\"; its inputs are \"ids\""),
        (vec![("ids", ids(1, 1)), ("ids", ids(1, 1))], "input \"ids\" is given twice"),
        (vec![("ids", random(0, &[1, 2]))], "input \"ids\" is f32[1, 2], but must be i64[batch, tokens]"),
        (vec![("ids", Tensor::scalar(1i64))], "input \"ids\" is i64[], but must be i64[batch, tokens]"),
        (vec![("ids", beyond)], "gather: index 50 is out of range for an axis of length 50"),
    ] {
        assert_eq!(session.run(inputs).unwrap_err().to_string(), message);
        assert_eq!(session.run([("ids", ids(2, 5))]).unwrap()["hidden"], expected["hidden"]);
    }
}

#[test]
fn sizes_that_must_agree_are_given() {
    let mut g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, [name.into()]).unwrap());
    g.add(a, b).and_then(|sum| g.output("sum", sum)).unwrap();
    let error = on_cpu(&g).session().run([("a", random(0, &[3])), ("b", random(0, &[4]))]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Shape);
    assert!(error.to_string().contains('3') && error.to_string().contains('4'), "{error}");
}

#[test]
fn a_run_over_the_memory_limit_is_refused_before_it_allocates() {
    let mut session = encoder().compile(Device::Cpu, Profile::default().with_memory_limit(2 << 20)).unwrap().session();
    let error = session.run([("ids", ids(100, 100))]).unwrap_err();
    assert!(error.to_string().ends_with("over the memory limit of 2.0 MiB"), "{error}");
    assert_eq!(session.memory_bytes(), 0);
    assert_eq!(session.run([("ids", ids(1, 2))]).unwrap()["hidden"].shape(), [1, 2, 200]);
    assert_eq!(
        encoder().compile(Device::Cpu, Profile::default().with_memory_limit(1000)).unwrap_err().kind(),
        ErrorKind::Memory
    );
}

#[test]
fn a_sum_over_an_absurd_broadcast_is_refused() {
    let mut g = Graph::new();
    let ones = g.fill(1f32, [1_000_000.into(), 1_000_000.into()]).unwrap();
    g.reduce(ones, &[0, 1], frit::Reduce::Sum).and_then(|sum| g.output("sum", sum)).unwrap();
    let error = g.compile(Device::Cpu, Profile::default().with_memory_limit(1 << 30)).unwrap_err();
    assert!(error.to_string().contains("f32[1000000, 1000000] needs 3.6 TiB"), "{error}");
}

#[test]
fn a_run_can_be_cancelled_or_time_out() {
    let (mut session, token, inputs) = (on_cpu(&encoder()).session(), CancelToken::default(), [("ids", ids(1, 2))]);
    session.set_cancel_token(Some(token.clone()));
    assert!(session.run(&inputs).is_ok());
    token.cancel();
    assert_eq!(session.run(&inputs).unwrap_err().kind(), ErrorKind::Cancelled);
    session.set_cancel_token(None);
    session.set_timeout(Some(Duration::ZERO));
    assert_eq!(session.run(&inputs).unwrap_err().kind(), ErrorKind::Cancelled);
    session.set_timeout(Some(Duration::MAX));
    assert!(session.run(&inputs).is_ok());
}

#[test]
fn bytes_that_are_no_model_are_refused() {
    assert!(Model::from_bytes(b"").unwrap_err().to_string().contains("empty"));
    assert_eq!(Model::open("no such file.onnx").unwrap_err().kind(), ErrorKind::Io);
}
