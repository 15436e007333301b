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

/// A GGUF file with one setting, an `f32` vector `bias` and a Q8_0 matrix `weights [3, 64]` of `(row - column) / 2`.
fn gguf() -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let longs = |numbers: &[u64]| numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
    let word = |number: u32| number.to_le_bytes().to_vec();
    let header = [b"GGUF".to_vec(), word(3), longs(&[2, 1])];
    let setting = [text("tokens"), word(9), word(8), longs(&[2]), text("a"), text("é")];
    let bias = [text("bias"), word(1), longs(&[3]), word(0), longs(&[0])];
    let weights = [text("weights"), word(2), longs(&[64, 3]), word(8), longs(&[32])];
    let mut file = [&header[..], &setting, &bias, &weights].concat().concat();
    file.resize(file.len().next_multiple_of(32), 0);
    file.extend([1f32, 2.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0].iter().flat_map(|value| value.to_le_bytes()));
    for (row, first) in (0..3i8).flat_map(|row| [(row, 0), (row, 32)]) {
        file.extend([0x00, 0x38].into_iter().chain((first..first + 32).map(|column| (row - column).cast_unsigned())));
    }
    file
}

#[test]
fn a_gguf_file_keeps_its_weights_quantized() -> frit::Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, gguf()).unwrap();
    let (checkpoint, mut g) = (frit::Checkpoint::open(&file)?, frit::Graph::new());
    let x = g.input("x", frit::DType::F32, [64.into()])?;
    let (weights, bias) = (g.weight(&checkpoint, "weights", &[3, 64])?, g.weight(&checkpoint, "bias", &[3])?);
    g.linear(x, weights, Some(bias)).and_then(|y| g.output("y", y))?;
    let (mut session, inputs) = (crate::on_cpu(&g).session(), [("x", frit::Tensor::new(&[64], vec![1f32; 64])?)]);
    assert_eq!(*session.run(&inputs)?["y"].values::<f32>()?, [-1007.0, -974.0, -941.0]);
    assert!(session.explain(&inputs, 0)?.steps[0].operation.starts_with("linear q8_0"));
    assert!(g.weight(&checkpoint, "weights", &[3, 68]).unwrap_err().to_string().contains("q8_0[3, 64]"));
    Ok(())
}

#[test]
fn a_damaged_gguf_file_is_refused() {
    let (file, whole) = (tempfile::NamedTempFile::new().unwrap(), gguf());
    let open = |bytes: &[u8]| std::fs::write(&file, bytes).map(|()| frit::Checkpoint::open(&file)).unwrap();
    for length in 4..whole.len() {
        assert!(open(&whole[..length]).unwrap_err().to_string().contains("GGUF file"), "{length}");
    }
    // The highest byte of the number of tensors, of settings, of a key's length and of an array's.
    for at in [15, 23, 31, 53] {
        let mut damaged = whole.clone();
        damaged[at] = 0x7f;
        assert!(open(&damaged).unwrap_err().to_string().contains("it announces"), "{at}");
    }
}
