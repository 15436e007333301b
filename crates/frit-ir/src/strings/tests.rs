use super::*;
use crate::ErrorKind;

fn vector(strings: &[&str]) -> Tensor {
    Tensor::from_strings(&[strings.len()], strings, &Limits::default()).unwrap()
}

fn intern(strings: &[&str]) -> Tensor {
    StringPool::intern(&vector(strings), &Limits::default()).unwrap()
}

#[test]
fn equal_strings_have_equal_handles_and_a_run_leaves_the_constants_alone() {
    let (constant, constants) = StringPool::default().enter(|| intern(&["b", "", "é"]));
    let constants = Arc::new(constants);
    for word in ["x", "y"] {
        constants.child().enter(|| {
            let handles = intern(&["é", word, "", "b", word]);
            assert_eq!(numbers(&handles).collect::<Vec<_>>(), [2, 3, 0, 1, 3]);
            let resolve = |tensor| StringPool::resolve(tensor, &Limits::default()).unwrap();
            assert_eq!(resolve(&handles), vector(&["é", word, "", "b", word]));
            assert_eq!(format!("{:?}", resolve(&constant)), r#"string[3] {"b", "", "é"}"#);
        });
    }
    assert_eq!(constant.strings().err().unwrap().kind(), ErrorKind::Unsupported);
}

#[test]
fn text_counts_toward_the_memory_limit() {
    let limits = Limits { memory: Some(1000), ..Limits::default() };
    let [a, b] = ["a", "b"].map(|letter| letter.repeat(600));
    assert_eq!(Tensor::from_strings(&[2], [&a, &b], &limits).unwrap_err().kind(), ErrorKind::Memory);
    assert!(Tensor::from_strings(&[2], [&a, &a], &limits).is_ok());
    StringPool::default().enter(|| {
        assert!(StringPool::intern(&vector(&[&a]), &limits).is_ok());
        assert_eq!(StringPool::intern(&vector(&[&b]), &limits).unwrap_err().kind(), ErrorKind::Memory);
    });
}

#[test]
fn tensors_of_strings_are_equal_when_their_text_is() {
    assert_ne!(vector(&["a", "b"]), vector(&["a", "c"]));
    assert_eq!(vector(&["", ""]), Tensor::zeros(DType::String, &[2], &Limits::default()).unwrap());
    assert!(Tensor::from_strings(&[2], ["a"], &Limits::default()).is_err());
    assert!(vector(&["1"]).cast(DType::I32, &Limits::default()).is_err());
}
