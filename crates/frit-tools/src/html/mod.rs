//! `explain --html`: a run as one page that needs no other file.
//!
//! Text from the model enters the page only inside one block of JSON, which the scripts turn into text nodes.

use std::io::Write;
use std::path::Path;

use frit::{Device, Explanation, StepInfo};
use frit_compiler::{BufferReport, Report, Role, StepReport};
use frit_formats::tensors::write_whole;
use frit_ir::Result;
use serde_json::{Value as Json, json};

use crate::explain::{engine_name, explain, kernels};
use crate::feed::Feed;
use crate::outputs::type_of;
use crate::roofline::Roofline;
use crate::runner::Runner;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("style.css");
/// They share one scope, and each uses only those before it.
const SCRIPTS: [&str; 11] = [
    include_str!("dom.js"),
    include_str!("run.js"),
    include_str!("diagnosis.js"),
    include_str!("overview.js"),
    include_str!("steps.js"),
    include_str!("layout.js"),
    include_str!("graph.js"),
    include_str!("memory.js"),
    include_str!("lists.js"),
    include_str!("details.js"),
    include_str!("main.js"),
];

/// Times a run of `model` on `feed`, measures the device's limits, and writes the page about it to `file`.
pub fn write(file: &Path, title: &str, model: &mut Runner, feed: &Feed) -> Result<()> {
    // The file is opened first, so that a path that can't be written fails before the long work.
    write_whole(file, |file| Ok(file.write_all(page(&gather(title, model, feed)?).as_bytes())?))
}

fn page(data: &Json) -> String {
    // No `<` is left that could end the block or start a comment. The data goes in last, so nothing in it is replaced.
    let data = data.to_string().replace('<', "\\u003c");
    PAGE.replacen("/*STYLE*/", STYLE, 1).replacen("/*SCRIPT*/", &SCRIPTS.join("\n"), 1).replacen("/*DATA*/", &data, 1)
}

fn gather(title: &str, model: &mut Runner, feed: &Feed) -> Result<Json> {
    let (device, profile) = (model.program().device(), model.program().profile().clone());
    let is_timed = device != Device::Reference;
    let (explanation, report) = explain(model, feed, is_timed)?;
    let roofline = is_timed.then(|| Roofline::measure(device, &profile)).transpose()?;
    let Explanation { node_count, arena_bytes, live_bytes, scratch_bytes, weight_bytes, .. } = explanation;
    let steps = explanation.steps.iter().zip(&report.steps);
    Ok(json!({
        "title": title,
        "version": env!("CARGO_PKG_VERSION"),
        "device": device.to_string(),
        "hardware": hardware(device)?,
        "precision": profile.precision.to_string(),
        "threads": profile.threads.filter(|_| device == Device::Cpu),
        "inputs": Json::from_iter(feed.values.iter().map(|(name, value)| json!([name, type_of(value)]))),
        "nodes": node_count,
        "kernels": kernels(&explanation),
        "arenaBytes": arena_bytes,
        "liveBytes": live_bytes,
        "scratchBytes": scratch_bytes,
        "weightBytes": weight_bytes,
        "steps": Json::from_iter(steps.map(|(info, own)| step(info, own, &report, roofline.as_ref()))),
        "buffers": Json::from_iter(report.buffers.iter().map(buffer)),
        "fusions": Json::from_iter(explanation.fusions.iter().map(crate::fusions::to_json)),
        "sources": Json::from_iter(report.sources.iter().map(|source| json!({ "source": source }))),
        "roofline": roofline,
    }))
}

fn hardware(device: Device) -> Result<String> {
    #[cfg(feature = "gpu")]
    if matches!(device, Device::Cuda(_) | Device::Wgpu(_)) {
        return Ok(frit::gpu::Gpu::open(device)?.description());
    }
    // Listing the devices would start every GPU's driver.
    frit::__private::describe_host(device)
}

fn step(info: &StepInfo, own: &StepReport, report: &Report, roofline: Option<&Roofline>) -> Json {
    let buffers = own.reads.iter().map(|&buffer| &report.buffers[buffer]);
    let weights: f64 =
        buffers.filter(|buffer| matches!(buffer.role, Role::Weight)).map(|buffer| buffer.bytes as f64).sum();
    // A weight was last read a whole run ago, so it comes from whichever memory holds all of them.
    let working_set = if weights > info.bytes / 2.0 { info.bytes.max(report.weight_bytes as f64) } else { info.bytes };
    json!({
        "operation": info.operation,
        "engine": engine_name(info),
        "kernel": info.kernel,
        "depth": info.depth,
        "inputs": info.inputs,
        "outputs": info.outputs,
        "nodes": info.origins,
        "reads": own.reads,
        "writes": own.writes,
        "sources": own.sources,
        "flops": info.flops,
        "bytes": info.bytes,
        "weightBytes": weights,
        "seconds": info.seconds,
        "arithmeticSeconds": roofline.map(|roofline| info.flops / roofline.flops),
        "memorySeconds": roofline.map(|roofline| info.bytes / roofline.bandwidth_at(working_set)),
    })
}

fn buffer(BufferReport { role, bytes }: &BufferReport) -> Json {
    match role {
        Role::Input(name) => json!({"role": "input", "name": &**name, "bytes": bytes}),
        Role::Output(name) => json!({"role": "output", "name": &**name, "bytes": bytes}),
        Role::Weight => json!({"role": "weight", "bytes": bytes}),
        Role::Arena(offset) => json!({"role": "arena", "offset": offset, "bytes": bytes}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_adds_no_markup() {
        let name = "</script><!--<script>/*SCRIPT*//*STYLE*/\u{2028}";
        let (hostile, plain) = (page(&json!({ "title": name })), page(&json!({})));
        assert_eq!(hostile.matches('<').count(), plain.matches('<').count());
        let block = hostile.split("application/json\">").nth(1).and_then(|rest| rest.split('<').next()).unwrap();
        assert_eq!(serde_json::from_str::<Json>(block).unwrap()["title"], name);
    }
}
