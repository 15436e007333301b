//! The Open Inference Protocol over HTTP, with Triton's extension for binary tensors.

mod joining;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use frit::{Axis, CancelToken, Port, Program, Result, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::batcher::Batcher;
use crate::failure::{Answer, Failure, require};
use crate::json::{self, aside, respond};
use crate::metrics::ModelMetrics;
use crate::models::Model;
use crate::{Server, Shared};
use joining::{Job, Running};

/// The header that gives the length of the JSON before a body's binary tensors.
const JSON_LENGTH: &str = "inference-header-content-length";

/// An ONNX model.
#[derive(Clone)]
pub struct Tensors {
    program: Program,
    batcher: Batcher<Running>,
}

impl Tensors {
    pub fn start(program: &Program, timeout: Option<Duration>, metrics: &ModelMetrics) -> Result<Self> {
        Ok(Self { program: program.clone(), batcher: Batcher::start(Running::new(program, timeout, metrics))? })
    }
}

/// The model and the action in `NAME[/versions/1][/ACTION]`. A name may have slashes.
fn find<'a>(server: &Server, path: &'a str, actions: &[&str]) -> Answer<(Arc<Model>, Tensors, &'a str)> {
    let (name, action) = path.rsplit_once('/').filter(|(_, action)| actions.contains(action)).unwrap_or((path, ""));
    let name = name.strip_suffix("/versions/1").unwrap_or(name);
    server
        .models()?
        .find(Some(name), "tensors", |model| model.tensors.as_ref())
        .map(|(model, tensors)| (model, tensors, action))
}

pub async fn describe_server() -> Answer {
    Ok(respond(
        &json!({"name": "frit", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data", "model_configuration"]}),
    ))
}

pub async fn list_models(server: Shared) -> Answer {
    let models = server.models()?.0.iter().filter(|model| model.tensors.is_some());
    Ok(respond(&Value::from_iter(models.map(|model| json!({"name": model.name, "version": "1", "state": "READY"})))))
}

pub async fn describe_model(server: Shared, Path(path): Path<String>) -> Answer {
    let (model, tensors, action) = find(&server, &path, &["ready", "config"])?;
    let describe = |port: &Port| {
        let length = |axis| if let Axis::Fixed(length) = axis { length as i64 } else { -1 };
        let (shape, datatype) = (
            Vec::from_iter(port.shape().unwrap_or(vec![Axis::Unknown]).into_iter().map(length)),
            port.dtype().and_then(wire::name_of),
        );
        match action {
            "config" => {
                json!({"name": port.name(), "data_type": datatype.map(|name| format!("TYPE_{}", name.replace("BYTES", "STRING"))), "dims": shape})
            }
            _ => json!({"name": port.name(), "datatype": datatype, "shape": shape}),
        }
    };
    let [inputs, outputs] = [frit::Model::inputs, frit::Model::outputs]
        .map(|ports| Vec::from_iter(ports(tensors.program.model()).iter().map(describe)));
    Ok(match action {
        "ready" => respond(&json!({"name": model.name, "ready": true})),
        "config" => respond(
            &json!({"name": model.name, "platform": "onnx_onnxv1", "max_batch_size": 0, "input": inputs, "output": outputs}),
        ),
        _ => respond(
            &json!({"name": model.name, "versions": ["1"], "platform": "onnx_onnxv1", "inputs": inputs, "outputs": outputs}),
        ),
    })
}

#[derive(Deserialize)]
struct Request<'a> {
    id: Option<String>,
    #[serde(default)]
    parameters: Parameters,
    #[serde(borrow)]
    inputs: Vec<Input<'a>>,
    #[serde(default)]
    outputs: Vec<Wanted>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    binary_data_output: Option<bool>,
    // These are of extensions that the server lacks.
    classification: Option<usize>,
    shared_memory_region: Option<String>,
}

impl Parameters {
    fn check(&self) -> Answer<()> {
        require(
            self.classification.is_none() && self.shared_memory_region.is_none(),
            "classification and shared memory are not supported",
        )
    }
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    shape: Vec<usize>,
    datatype: String,
    #[serde(default)]
    parameters: Parameters,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Wanted {
    name: String,
    #[serde(default)]
    parameters: Parameters,
}

/// A request that has been read.
struct Asked {
    id: Option<String>,
    /// In the model's order.
    inputs: Vec<Tensor>,
    /// The position of each output that is wanted, and whether as bytes.
    outputs: Vec<(usize, bool)>,
}

fn read(model: &frit::Model, body: &[u8], json_length: Option<usize>) -> Answer<Asked> {
    let parts = body.split_at_checked(json_length.unwrap_or(body.len()));
    let (text, mut binary) = parts.ok_or_else(|| Failure::bad("the body is shorter than its JSON is said to be"))?;
    let request: Request<'_> =
        json::text(text).and_then(|text| json::check(text, usize::MAX).and_then(|()| json::parse(text)))?;
    let position = |ports: &[Port], name: &str, role: &str| {
        let unknown = || {
            Failure::bad(format_args!(
                "the model has no {role} {name:?}; its {role}s are {:?}",
                Vec::from_iter(ports.iter().map(Port::name))
            ))
        };
        ports.iter().position(|port| port.name() == name).ok_or_else(unknown)
    };
    let mut inputs = vec![None; model.inputs().len()];
    for Input { name, shape, datatype, parameters, data } in request.inputs {
        let place = &mut inputs[position(model.inputs(), &name, "input")?];
        let mut decode = || {
            parameters.check()?;
            match (data, parameters.binary_data_size) {
                (Some(data), None) => wire::from_json(&datatype, &shape, data.get()),
                (None, Some(size)) => wire::from_binary(
                    &datatype,
                    &shape,
                    binary.split_off(..size).ok_or_else(|| Failure::bad("the body ends before its bytes do"))?,
                ),
                _ => Err(Failure::bad("it must have either data or binary_data_size")),
            }
        };
        let tensor = decode()
            .map_err(|failure| Failure::new(failure.status, format_args!("input {name:?}: {}", failure.message)))?;
        require(place.replace(tensor).is_none(), format_args!("input {name:?} is given twice"))?;
    }
    require(binary.is_empty(), format_args!("the body has {} bytes that belong to no input", binary.len()))?;
    let given = |(tensor, port): (Option<Tensor>, &Port)| {
        tensor.ok_or_else(|| Failure::bad(format_args!("input {port} is missing")))
    };
    let (mut outputs, are_binary) = (Vec::new(), request.parameters.binary_data_output.unwrap_or(false));
    for Wanted { name, parameters } in &request.outputs {
        let at = parameters.check().and_then(|()| position(model.outputs(), name, "output"))?;
        require(outputs.iter().all(|&(other, _)| other != at), format_args!("output {name:?} is asked for twice"))?;
        outputs.push((at, parameters.binary_data.unwrap_or(are_binary)));
    }
    if outputs.is_empty() {
        outputs.extend((0..model.outputs().len()).map(|at| (at, are_binary)));
    }
    Ok(Asked {
        id: request.id,
        inputs: inputs.into_iter().zip(model.inputs()).map(given).collect::<Answer<_>>()?,
        outputs,
    })
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'a str,
    shape: &'a [usize],
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct Answered<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    outputs: Vec<Output<'a>>,
}

fn write(name: &str, ports: &[Port], asked: Asked, results: &[Option<Tensor>]) -> Answer {
    let (mut outputs, mut binary) = (Vec::new(), Vec::new());
    for &(at, is_binary) in &asked.outputs {
        let found = results[at].as_ref().and_then(|tensor| Some((tensor, wire::name_of(tensor.dtype())?)));
        let (tensor, datatype) = found.ok_or_else(|| {
            Failure::bad(format_args!("the protocol can't carry output {}: ask for the others", ports[at]))
        })?;
        let parameters = is_binary
            .then(|| wire::to_binary(tensor, &mut binary).map(|size| json!({"binary_data_size": size})))
            .transpose()?;
        let data = (!is_binary).then(|| wire::to_json(tensor)).transpose()?;
        outputs.push(Output { name: ports[at].name(), datatype, shape: tensor.shape(), parameters, data });
    }
    let answered = Answered { model_name: name, model_version: "1", id: asked.id, outputs };
    if !asked.outputs.iter().any(|&(_, is_binary)| is_binary) {
        return Ok(respond(&answered));
    }
    let head = serde_json::to_vec(&answered).map_err(|_| Failure::lost())?;
    let headers =
        [(header::CONTENT_TYPE.as_str(), "application/octet-stream".into()), (JSON_LENGTH, head.len().to_string())];
    Ok((headers, [head, binary].concat()).into_response())
}

/// Stops a run whose client has left.
struct CancelOnDrop(CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub async fn infer(server: Shared, Path(path): Path<String>, headers: HeaderMap, body: Bytes) -> Answer {
    let (model, Tensors { program, batcher }, "infer") = find(&server, &path, &["infer"])? else {
        return Err(Failure::new(StatusCode::NOT_FOUND, "there is no such route"));
    };
    let length = headers.get(JSON_LENGTH).map(|length| length.to_str().ok().and_then(|length| length.parse().ok()));
    let length = length
        .map(|length| length.ok_or_else(|| Failure::bad("Inference-Header-Content-Length is no length")))
        .transpose()?;
    let (_place, graph, waiting) = (model.admit()?, program.model().clone(), CancelOnDrop(CancelToken::default()));
    // Binary tensors are only copied.
    let work = length.map_or(body.len(), |length: usize| length.saturating_add(body.len() / 256));
    let mut asked = aside(work, move || read(&graph, &body, length)).await?;
    let results = batcher.run(Job { inputs: std::mem::take(&mut asked.inputs), cancel: waiting.0.clone() }).await?;
    let work = asked
        .outputs
        .iter()
        .filter_map(|&(at, is_binary)| Some(results[at].as_ref()?.bytes().len() / if is_binary { 256 } else { 1 }))
        .sum();
    aside(work, move || write(&model.name, program.model().outputs(), asked, &results)).await
}
