//! The steps of a run, as a table for people and as JSON.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use frit::{Engine, Explanation, StepInfo};
use frit_compiler::Report;
use frit_ir::{Bytes, Result};
use serde_json::json;

use crate::feed::Feed;
use crate::fusions;
use crate::runner::Runner;

/// Explains a run on `feed`. To `measure` each step takes about another second, and at least three runs.
pub fn explain(model: &mut Runner, feed: &Feed, measure: bool) -> Result<(Explanation, Report)> {
    let untimed = model.explain(feed, 0)?;
    if !measure {
        return Ok(untimed);
    }
    // The first run also chose kernels and touched its memory, so the second tells how long a timed one takes.
    let start = Instant::now();
    model.explain(feed, 1)?;
    model.explain(feed, (Duration::from_secs(1).div_duration_f64(start.elapsed()) as usize).clamp(3, 200))
}

/// A step's operation and operands, and the first node that it came from.
pub(crate) fn title(step: &StepInfo) -> String {
    let origin = step.origins.first().map(|origin| format!(", from {origin}")).unwrap_or_default();
    format!("{} of {}{origin}", step.operation, step.inputs.join(", "))
}

pub(crate) fn kernels(explanation: &Explanation) -> usize {
    explanation.steps.iter().filter(|step| step.engine != Engine::Host).count()
}

pub(crate) fn engine_name(step: &StepInfo) -> &'static str {
    match step.engine {
        Engine::Host => "host",
        Engine::Fallback => "fallback",
        _ => "kernel",
    }
}

/// Billions per second.
fn rate(amount: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { amount / seconds / 1e9 } else { 0.0 }
}

/// One JSON object.
pub fn to_json(explanation: &Explanation) -> serde_json::Value {
    let step = |step: &StepInfo| {
        json!({
            "operation": step.operation,
            "engine": engine_name(step),
            "kernel": step.kernel,
            "depth": step.depth,
            "inputs": step.inputs,
            "outputs": step.outputs,
            "origins": step.origins,
            "flops": step.flops,
            "bytes": step.bytes,
            "ms": step.seconds.map(|seconds| seconds * 1e3),
            "gflops": step.seconds.map(|seconds| rate(step.flops, seconds)),
        })
    };
    json!({
        "nodes": explanation.node_count,
        "kernels": kernels(explanation),
        "arena_bytes": explanation.arena_bytes,
        "live_bytes": explanation.live_bytes,
        "scratch_bytes": explanation.scratch_bytes,
        "weight_bytes": explanation.weight_bytes,
        "fallbacks": explanation.fallbacks().map(title).collect::<Vec<_>>(),
        "fusions": explanation.fusions.iter().map(fusions::to_json).collect::<Vec<_>>(),
        "steps": explanation.steps.iter().map(step).collect::<Vec<_>>(),
    })
}

/// Each step, then the time by operator if it was measured, then the totals.
pub fn to_text(explanation: &Explanation) -> String {
    let timed = explanation.steps.iter().any(|step| step.seconds.is_some());
    let mut lines = Vec::new();
    if timed {
        lines.push(format!("step {COLUMNS}"));
    }
    for (number, step) in explanation.steps.iter().enumerate() {
        let blank = if timed { " ".repeat(COLUMNS.len()) } else { String::new() };
        let figures = step.seconds.map_or_else(|| blank.clone(), |seconds| columns(seconds, step.flops, step.bytes));
        let indent = "  ".repeat(step.depth);
        let how = if step.engine == Engine::Kernel { &step.kernel } else { engine_name(step) };
        let (inputs, outputs) = (step.inputs.join(", "), step.outputs.join(", "));
        lines.push(format!("{number:4} {figures} {indent}{} ({inputs}) -> {outputs}  [{how}]", step.operation));
        if !step.origins.is_empty() {
            lines.push(format!("     {blank} {indent}  from {}", some_of(&step.origins)));
        }
    }
    lines.extend(fusions::to_lines(&explanation.fusions));
    if timed {
        lines.push(format!("\nsteps{COLUMNS}"));
        lines.extend(by_operator(&explanation.steps));
    }
    let Explanation { node_count: nodes, arena_bytes, live_bytes, scratch_bytes, weight_bytes, .. } = *explanation;
    let [arena, live, scratch, weights] = [arena_bytes, live_bytes, scratch_bytes, weight_bytes].map(Bytes);
    let (kernels, fallbacks) = (kernels(explanation), explanation.fallbacks().count());
    lines.push(format!("\nnodes: {nodes}, kernels: {kernels}, fallbacks: {fallbacks}"));
    lines.push(format!("arena: {arena}, live at once: {live}, scratch: {scratch}, weights: {weights}"));
    lines.join("\n")
}

const COLUMNS: &str = "       ms GFLOP/s   GB/s";

fn columns(seconds: f64, flops: f64, bytes: f64) -> String {
    format!("{:9.3} {:7.1} {:6.1}", seconds * 1e3, rate(flops, seconds), rate(bytes, seconds))
}

pub(crate) fn some_of(origins: &[String]) -> String {
    const SHOWN: usize = 4;
    match origins.split_at_checked(SHOWN) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => origins.join(", "),
    }
}

/// A line for each operator, the slowest first, after one for all of them.
fn by_operator(steps: &[StepInfo]) -> Vec<String> {
    let mut totals = BTreeMap::<&str, (usize, f64, f64, f64)>::new();
    for (step, seconds) in steps.iter().filter_map(|step| Some((step, step.seconds?))) {
        for name in ["(all)", step.operation.split(' ').next().unwrap_or_default()] {
            let total = totals.entry(name).or_default();
            *total = (total.0 + 1, total.1 + seconds, total.2 + step.flops, total.3 + step.bytes);
        }
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    let line = |(name, (count, seconds, flops, bytes))| format!("{count:4} {} {name}", columns(seconds, flops, bytes));
    totals.into_iter().map(line).collect()
}
