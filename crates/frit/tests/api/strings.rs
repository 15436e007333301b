//! Strings and maps, on scikit-learn's exports among the field cases.

use frit::{DType, Data, Device, ErrorKind, Graph, Model, Operator, Profile, Session, Tensor};

fn open(case: &str) -> Model {
    Model::open(format!("{}/../../tests/field-cases/{case}/model.onnx", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn session(model: &Model, profile: Profile) -> Session {
    model.compile(Device::Cpu, profile).unwrap().session()
}

fn texts(texts: &[&str]) -> Tensor {
    Tensor::from_strings(&[texts.len(), 1], texts).unwrap()
}

#[test]
fn a_classifier_takes_strings_and_gives_labels_and_maps() {
    let model = open("sklearn_text_classifier");
    assert_eq!(model.outputs()[1].to_string(), "output_probability: sequence of map from string to f32");
    let outputs =
        session(&model, Profile::default()).run([("text", texts(&["GREAT fun", "bad plot"]).view())]).unwrap();
    assert_eq!(outputs["output_label"].strings().unwrap().collect::<Vec<_>>(), ["up", "down"]);
    let Data::Maps { keys, values } = &outputs.into_vec()[1] else { panic!("it gives no maps") };
    assert_eq!(format!("{keys:?} {:?}", values.shape()), r#"string[2] {"down", "up"} [2, 2]"#);
}

#[test]
fn strings_count_toward_the_memory_limit_of_one_run() {
    let mut session = session(&open("sklearn_text_classifier"), Profile::default().with_memory_limit(1 << 20));
    let error = session.run([("text", texts(&[&"x".repeat(2 << 20)]))]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Memory, "{error}");
    // Together, these are over the limit.
    for run in 0..80 {
        session.run([("text", texts(&[&format!("{run:X>16000}")]))]).unwrap();
    }
}

#[test]
fn a_map_is_checked() {
    let mut session = session(&open("sklearn_dict_features"), Profile::default());
    let mut run =
        |keys, values| session.run([("features", Data::Map { keys, values })]).map(drop).map_err(|e| e.to_string());
    let (keys, values) = (Tensor::from_strings(&[2], ["b", "a"]).unwrap(), Tensor::new(&[2], vec![1f32, 2.0]).unwrap());
    assert_eq!(run(keys.clone(), values.clone()), Ok(()));
    let short = run(keys, Tensor::new(&[1], vec![1f32]).unwrap()).unwrap_err();
    assert!(short.ends_with("its keys have shape [2], but its values [1]"), "{short}");
    let numbered = run(Tensor::new(&[2], vec![1i64, 2]).unwrap(), values).unwrap_err();
    assert!(numbered.ends_with("a map from i64 to f32, but must be map from string to f32"), "{numbered}");
}

#[test]
fn a_custom_operator_sees_text() {
    let mut model = open("sklearn_text_classifier");
    model.register_operator("", "StringNormalizer", |node| {
        let flatter = Operator::new("flatter", |inputs| {
            Ok(vec![Tensor::from_strings(
                inputs[0].shape(),
                inputs[0].strings()?.map(|text| text.replace("bad", "great")),
            )?])
        });
        Ok(flatter.with_output(DType::String, node.input(0).unwrap().1))
    });
    let outputs = session(&model, Profile::default()).run([("text", texts(&["bad"]))]).unwrap();
    assert_eq!(outputs["output_label"].strings().unwrap().next(), Some("up"));
}

#[test]
fn strings_are_not_bytes_and_not_for_built_graphs() {
    assert!(Tensor::from_bytes(DType::String, &[1], &[1, 0, 0, 0]).is_err());
    assert_eq!(Graph::new().constant(texts(&["a"])).unwrap_err().kind(), ErrorKind::Unsupported);
}
