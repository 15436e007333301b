//! Files that are broken, unusual or large.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use frit_ir::{CustomOp, DType};
use prost::Message;

use super::notation::{self, bytes};
use super::*;
use crate::onnx::proto::{Entry, TensorProto};
use crate::onnx::{AttributeValue, CustomKernel, Guard, MAX_NESTING, write_tensor};

const NEGATE: &str = "x:i64[n] -> y { y = Neg x ; }";

#[test]
fn other_kinds_of_file_are_called_what_they_are() {
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"<html><body>404</body></html>", "HTML page"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"{ \"error\": \"no\" }", "JSON"),
        (b"Entry not found", "not an ONNX model"),
    ];
    for (file, kind) in cases {
        let error = load(file.to_vec()).unwrap_err().to_string();
        assert!(error.contains(kind), "{error}");
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let file = notation::encode(NEGATE);
    for length in 1..file.len() {
        let error = load(file[..length].to_vec()).unwrap_err().to_string();
        assert!(error.contains("truncated"), "{length}: {error}");
    }
}

/// A model that gives two `i32`s, from offset 1 of the file at `location`.
fn external_model(location: &str) -> Vec<u8> {
    let entry = |key, value| Entry { key: bytes(key), value: bytes(value) };
    let external_data = vec![entry("location", location), entry("offset", "1")];
    let weight = TensorProto {
        name: bytes("w"),
        dims: vec![2],
        data_type: 6,
        data_location: 1,
        external_data,
        ..Default::default()
    };
    let mut graph = notation::graph(&mut "-> w { }".split_whitespace().peekable());
    graph.initializer.push(weight.encode_to_vec().into());
    notation::wrap(&graph, Vec::new())
}

const WEIGHTS: &[u8] = &[0, 5, 0, 0, 0, 7, 0, 0, 0];

fn external_weights(model: Result<OnnxModel>) -> String {
    model.map_or_else(
        |error| error.to_string(),
        |model| format!("{:?}", run_values(&model, &[]).unwrap().0[0].tensors()),
    )
}

fn write(path: &Path, contents: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

#[test]
fn external_data_must_be_whole_and_inside_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (path, outside) = (root.path().join("model/model.onnx"), root.path().join("outside.bin"));
    write(&outside, WEIGHTS);
    write(&root.path().join("model/data/good.bin"), WEIGHTS);
    write(&root.path().join("model/short.bin"), &WEIGHTS[..8]);
    write(&root.path().join("model/pointer.bin"), b"version https://git-lfs.github.com/spec/v1\n");
    for (location, outcome) in [
        ("./data/good.bin", "i32[2] {5, 7}"),
        ("absent.bin", "\"absent.bin\" is missing"),
        ("short.bin", "\"short.bin\" is truncated"),
        ("pointer.bin", "Git LFS pointer"),
        ("data", "it is a folder"),
        ("../outside.bin", "outside the model's folder"),
        ("data/../../outside.bin", "outside the model's folder"),
        (outside.to_str().unwrap(), "outside the model's folder"),
    ] {
        write(&path, &external_model(location));
        let found = external_weights(OnnxModel::open(&path));
        assert!(found.contains(outcome), "{location}: {found}");
    }
}

#[cfg(unix)]
#[test]
fn only_the_hub_caches_links_may_leave_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let repository = root.path().join("hub/models--a--b");
    let snapshot = repository.join("snapshots/main");
    fs::create_dir_all(&snapshot).unwrap();
    write(&repository.join("blobs/1"), &external_model("weights"));
    std::os::unix::fs::symlink("../../blobs/1", snapshot.join("model.onnx")).unwrap();
    for (target, outcome) in [
        ("../../blobs/2", "{5, 7}"),
        ("../../../blobs/ab/abcd", "{5, 7}"),
        ("../../../../private", "a link to outside the model's folder"),
    ] {
        write(&snapshot.join(target), WEIGHTS);
        std::os::unix::fs::symlink(target, snapshot.join("weights")).unwrap();
        let found = external_weights(OnnxModel::open(snapshot.join("model.onnx")));
        assert!(found.contains(outcome), "{target}: {found}");
        fs::remove_file(snapshot.join("weights")).unwrap();
    }
}

#[test]
fn external_data_can_come_from_memory() {
    let open = |external_files| {
        let options = crate::onnx::LoadOptions { external_files, ..Default::default() };
        OnnxModel::from_memory(InMemory::share(external_model("./w.bin")), &options)
    };
    assert!(external_weights(open(BTreeMap::from([("w.bin".into(), InMemory::share(WEIGHTS))]))).contains("{5, 7}"));
    assert!(external_weights(open(BTreeMap::new())).contains("\"./w.bin\" is missing"));
}

#[test]
fn weights_stay_in_the_file() {
    let file = InMemory::share(notation::encode("-> y { y = Identity [1,2,3] ; }"));
    let model = OnnxModel::from_memory(file.clone(), &Default::default()).unwrap();
    let outputs = run_values(&model, &[]).unwrap().0;
    assert!(file.bytes().as_ptr_range().contains(&outputs[0].tensors()[0].bytes().as_ptr()));
}

#[test]
fn an_initializer_that_is_an_input_can_be_overridden() {
    let mut graph = notation::graph(&mut "w:i64[] -> y { y = Neg w ; }".split_whitespace().peekable());
    graph.initializer.push(write_tensor("w", &Tensor::scalar(3i64)).into());
    let model = load(notation::wrap(&graph, Vec::new())).unwrap();
    assert!(model.inputs().is_empty());
    assert_eq!(run_values(&model, &[]).unwrap().0, [Tensor::scalar(-3i64).into()]);
    let (mut pins, limits) = (Specialization::default(), Limits::default());
    pins.set("w", Guard::Axes(Vec::new()));
    let Ok(Import::Ready(imported)) = model.import(&pins, &CustomOperators::default(), &limits) else { panic!() };
    assert_eq!(evaluate(&imported.graph, &[Tensor::scalar(4i64)], &limits).unwrap(), [Tensor::scalar(-4i64)]);
}

#[test]
fn nodes_may_come_in_any_order() {
    let text = "x:i64[n] -> z { z = If true then_branch= -> y { } else_branch= -> x { } ; y = Neg a ; a = Add x x ; }";
    assert_eq!(run_unpinned(text, &[counting(&[3])]), "i64[3] {0, -2, -4}");
}

#[test]
fn an_output_may_be_listed_twice() {
    assert_eq!(run_unpinned("x:i64[] -> y y { y = Neg x ; }", &[Tensor::scalar(1i64)]), "i64[] {-1} i64[] {-1}");
}

#[test]
fn malformed_graphs_name_their_fault() {
    for (text, message) in [
        (
            "x:f32[] -> c { c = Neg b ; a = Add x b ; b = Neg a ; }",
            "the graph has a cycle through Neg \"b\", Add \"a\"",
        ),
        ("x:f32[] -> y { y = Neg y ; }", "the graph has a cycle through Neg \"y\""),
        ("-> y { y = Neg ghost ; }", "Neg \"y\" reads \"ghost\", which no node, input or initializer defines"),
        ("x:f32[] -> y { y = Neg x ; y = Abs x ; }", "the value \"y\" is defined twice, the second time by Abs \"y\""),
        ("x:complex[2] -> x { }", "input \"x\": complex64 tensors are not supported"),
        ("x:f32[2] -> y { y = Softmax x axis=3 ; }", "Softmax \"y\" on f32[2]: axis 3 is out of range for rank 1"),
    ] {
        assert_eq!(refusal(text), message);
    }
}

#[test]
fn all_unsupported_operators_are_in_one_list() {
    let text = "x:f32[] -> y { a = Frob x ; b = Frob a ; c = Call b ;
                    y = If true then_branch= -> t { t = acme.Inner c ; } else_branch= -> c { } ; }
                function Call p -> q { q = Deep p ; }";
    assert_eq!(refusal(text), "unsupported operators: Deep, Frob (2 nodes), acme.Inner");
}

#[test]
fn nesting_and_rank_have_limits() {
    let nested = |depth| {
        let wrap = |inner| format!("-> y {{ y = If c else_branch= -> x {{ }} then_branch= {inner} ; }}");
        format!("c:bool[] x:f32[] {}", (0..depth).fold("-> x { }".to_owned(), |inner, _| wrap(inner)))
    };
    assert_eq!(run_unpinned(&nested(MAX_NESTING), &[Tensor::scalar(true), Tensor::scalar(2f32)]), "f32[] {2.0}");
    assert!(refusal(&nested(MAX_NESTING + 1)).contains("nested deeper than the limit"));
    assert!(refusal("x:f32[] -> y { y = F x ; } function F a -> b { b = F a ; }").contains("calls itself"));
    assert!(refusal(&format!("x:f32[{}] -> x {{ }}", "1,".repeat(33))).contains("rank 33, over the limit of 32"));
}

#[test]
fn functions_that_double_at_each_level_are_refused() {
    let level = |n: usize| format!("function F{n} a -> c {{ b = F{0} a ; c = F{0} b ; }} ", n + 1);
    let text =
        format!("x:f32[] -> y {{ y = F0 x ; }} {} function F40 a -> a {{ }}", (0..40).map(level).collect::<String>());
    assert!(refusal(&text).contains("more nodes to the model than the limit"));
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let chain: String = (0..100_000).rev().map(|n| format!("v{} = Neg v{n} ; ", n + 1)).collect();
    assert_eq!(import(&format!("v0:f32[n] -> v100000 {{ {chain} }}")).unwrap().graph.nodes().len(), 100_001);
}

#[test]
fn functions_pass_on_attributes_and_inputs_that_are_left_out() {
    let text = "x:i64[2,2] -> y z { y = Outer x keep=0 ; z = Outer x [1] ; }
                function Outer x axes -> y { y = Inner x axes dims=@keep ; }
                function Inner y axes -> x { x = ReduceSum y axes keepdims=@dims ; }";
    assert_eq!(run_unpinned(text, &[counting(&[2, 2])]), "i64[] {6} i64[2, 1] {1, 5}");
}

#[test]
fn a_custom_operator_gets_its_attributes_and_decides_its_length() {
    struct Repeat(usize);
    impl CustomOp for Repeat {
        fn name(&self) -> &str {
            "repeat"
        }
        fn run(&self, inputs: &[Tensor], _: &Limits) -> Result<Vec<Tensor>> {
            Ok(vec![Tensor::vector(inputs[0].values::<i64>()?.repeat(self.0))])
        }
    }
    let (mut custom, limits) = (CustomOperators::default(), Limits::default());
    custom.register("acme", "Repeat", |node| {
        let AttributeValue::Int(times) = node.attributes["times"] else { panic!() };
        Ok(CustomKernel { operator: Arc::new(Repeat(times as usize)), outputs: vec![(DType::I64, vec![None])] })
    });
    let model = model("x:i64[n] -> y { r = acme.Repeat x times=2 ; y = Neg r ; }");
    let Ok(Import::Ready(imported)) = model.import(&Specialization::default(), &custom, &limits) else { panic!() };
    assert_eq!(evaluate(&imported.graph, &[counting(&[2])], &limits).unwrap(), [Tensor::vector(vec![0i64, -1, 0, -1])]);
}

#[test]
fn wrong_inputs_are_named() {
    let pins = |name, tensor: Tensor| model(NEGATE).pins(&Needs::default(), &[(name, &tensor.into())]).unwrap_err();
    assert_eq!(pins("z", counting(&[1])).to_string(), "the model has no input \"z\"; its inputs are \"x\"");
    assert_eq!(pins("x", Tensor::scalar(1f32)).to_string(), "input \"x\": it is f32[], but must be i64[n]");
}
