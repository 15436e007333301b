//! Takes any bytes through loading, importing and running. The mutation test and the fuzz target share this.

use std::time::{Duration, Instant};

use frit_formats::file::InMemory;
use frit_formats::onnx::{Axis, CustomOperators, Import, OnnxModel, OnnxValue, ValueType};
use frit_ir::eval::evaluate;
use frit_ir::{DType, ErrorKind, Limits, Result, Scalar, Tensor};

/// Runs the model in `file` on made-up inputs, and says whether it got to the end.
///
/// # Panics
/// If Frit breaks one of its own rules. Any other error is a proper answer to a bad file.
pub fn exercise(file: &[u8]) -> bool {
    let deadline = Some(Instant::now() + Duration::from_millis(200));
    match run(file, &Limits { memory: Some(1 << 20), deadline, ..Limits::default() }) {
        Err(error) if error.kind() == ErrorKind::Internal => panic!("{error}"),
        outcome => outcome.is_ok(),
    }
}

fn run(file: &[u8], limits: &Limits) -> Result<Vec<OnnxValue>> {
    let model = OnnxModel::from_memory(InMemory::share(file.to_vec()), &Default::default())?;
    let values: Vec<_> = model.inputs().iter().map(|port| make_up(&port.declared, limits)).collect::<Result<_>>()?;
    let inputs: Vec<_> = model.inputs().iter().map(|port| port.name.as_str()).zip(&values).collect();
    let mut search = model.search(&inputs)?;
    loop {
        match model.import(search.pins(), &CustomOperators::default(), limits)? {
            Import::Needs(more) => search.meet(&more)?,
            Import::Ready(imported) => {
                imported.graph.verify().expect("an imported graph is well formed");
                let run = |flat: &[Tensor]| imported.assemble_outputs(evaluate(&imported.graph, flat, limits)?, limits);
                match imported.with_inputs(&inputs, limits, run) {
                    Ok(outputs) => return Ok(outputs),
                    Err(error) => search.recover(Some(&imported), error)?,
                }
            }
        }
    }
}

fn make_up(declared: &ValueType, limits: &Limits) -> Result<OnnxValue> {
    let dtype = declared.dtype()?;
    let of_type = |dtype, shape: &[usize]| match dtype {
        DType::String => {
            let count = Tensor::zeros(dtype, shape, limits)?.count();
            Tensor::from_strings(shape, ["a b", "", "7"].iter().cycle().take(count), limits)
        }
        _ => Tensor::from_fn(dtype, shape, limits, |at| Ok(Scalar::from((at as i64 + 1) % 3))),
    };
    let tensor = |shape: &[usize]| of_type(dtype, shape);
    Ok(match declared {
        &ValueType::Map { key, .. } => OnnxValue::Map([of_type(key, &[3])?, tensor(&[3])?]),
        ValueType::Tensor { shape: Some(axes), .. } => {
            let length = |axis: &Axis| if let Axis::Fixed(length) = axis { *length } else { 3 };
            tensor(&axes.iter().map(length).collect::<Vec<_>>())?.into()
        }
        ValueType::Optional(inner) => OnnxValue::Optional(Some(Box::new(make_up(inner, limits)?))),
        ValueType::Sequence(_) => OnnxValue::Sequence(vec![tensor(&[2])?, tensor(&[3])?]),
        _ => tensor(&[2, 3])?.into(),
    })
}
