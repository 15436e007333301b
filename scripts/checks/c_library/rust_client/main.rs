//! Prints MiniLM's output with the `ort` crate, which loads the library at `ORT_DYLIB_PATH`.
//!
//! usage: rust-client MODELS TOKEN...

use ort::memory::MemoryInfo;
use ort::session::Session;
use ort::session::builder::GraphOptimizationLevel;
use ort::value::{Tensor, TensorRef};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let models = std::env::args().nth(1).ok_or("give the models' folder")?;
    let ids = std::env::args().skip(2).map(|token| token.parse()).collect::<Result<Vec<i64>, _>>()?;
    let environment = ort::init().with_telemetry(false).build()?;
    assert!(ort::info().contains("Frit"));

    let mut builder =
        Session::builder(&environment)?.with_optimization_level(GraphOptimizationLevel::All)?.with_intra_threads(2)?;
    let mut session = builder.commit_from_file(format!("{models}/minilm.onnx"))?;
    assert_eq!(session.inputs()[0].name(), "input_ids");
    assert_eq!(**session.outputs()[0].dtype().tensor_shape().ok_or("no shape")?, [-1, -1, 384]);
    let (shape, ones, zeros) = ([1, ids.len()], vec![1i64; ids.len()], vec![0i64; ids.len()]);
    let feed = [("input_ids", &ids), ("attention_mask", &ones), ("token_type_ids", &zeros)];
    let view = |at: usize| TensorRef::from_array_view((shape, &feed[at].1[..]));
    let hidden = session.run(ort::inputs![view(0)?, view(1)?, view(2)?])?[0].try_extract_tensor::<f32>()?.1.to_vec();

    let error = session.run(ort::inputs!["input_ids" => view(0)?]).err().ok_or("a run lacked inputs and passed")?;
    assert!(error.to_string().contains("attention_mask"), "{error}");

    // The crate copies a tensor with a model of its own, in the .ort format.
    assert_eq!(Tensor::from_array((shape, ids.clone()))?.clone().extract_tensor().1, ids);

    let mut binding = session.create_binding()?;
    for (name, values) in feed {
        binding.bind_input(name, &Tensor::from_array((shape, values.clone()))?)?;
    }
    binding.bind_output_to_device("last_hidden_state", &MemoryInfo::default())?;
    assert_eq!(session.run_binding(&binding)?["last_hidden_state"].try_extract_tensor::<f32>()?.1, hidden);

    let mut session =
        Session::builder(&environment)?.commit_from_memory(&std::fs::read(format!("{models}/strings.onnx"))?)?;
    let words = Tensor::from_string_array(([2], &["ab", "é"][..]))?;
    assert_eq!(session.run(ort::inputs![words])?[0].try_extract_strings()?.1, ["abab", "éé"]);

    hidden.iter().for_each(|value| println!("{value}"));
    Ok(())
}
