//! Nothing that happens to a file after it is opened changes an answer.

use std::fs;

use frit::{Checkpoint, DType, Device, Graph, Model, Profile, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{on_cpu, random};

#[test]
fn a_model_outlives_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let written = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits.onnx")).unwrap();
    let answer = |model: &Model| {
        let mut session = model.compile(Device::Cpu, Profile::default()).unwrap().session();
        let outputs = session.run([("pictures", random(1, &[2, 1, 12, 12]))]).unwrap();
        outputs.get("probabilities").unwrap().values::<f32>().unwrap().to_vec()
    };
    fs::write(&path, &written).unwrap();
    let model = Model::open(&path).unwrap();
    for later in [vec![0; written.len()], Vec::new()] {
        fs::write(&path, later).unwrap();
        assert_eq!(answer(&model), answer(&Model::from_bytes(written.clone()).unwrap()));
    }
}

/// A table is looked up where it lies, and a large file is not held in memory.
#[test]
fn a_large_table_outlives_its_file() {
    let (folder, shape) = (tempfile::tempdir().unwrap(), [3000, 512]);
    let path = folder.path().join("model.safetensors");
    let values: Vec<_> = (0..shape[0] * shape[1]).map(|at| at as f32).collect();
    let table = TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(&values)).unwrap();
    safetensors::serialize_to_file([("table", table)], None, &path).unwrap();

    let mut graph = Graph::new();
    let table = graph.weight(&Checkpoint::open(&path).unwrap(), "table", &shape).unwrap();
    let ids = graph.input("ids", DType::I64, [1.into()]).unwrap();
    graph.gather(table, ids, 0).and_then(|row| graph.output("row", row)).unwrap();
    let mut session = on_cpu(&graph).session();
    for later in [vec![0; values.len() * 4], Vec::new()] {
        fs::write(&path, later).unwrap();
        let outputs = session.run([("ids", Tensor::new(&[1], vec![2999i64]).unwrap())]).unwrap();
        assert_eq!(outputs.get("row").unwrap().values::<f32>().unwrap()[..], values[2999 * 512..]);
    }
}
