//! Profiles in Chrome's Trace Event Format, with the names and categories that ONNX Runtime gives its events.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use frit::StepInfo;
use serde_json::{Value, json};

use crate::{Code, Error, Result};

/// A profile stops growing here, as ONNX Runtime's does.
const MAX_EVENTS: usize = 1_000_000;

pub(crate) struct Profiler {
    path: PathBuf,
    file: File,
    start: Instant,
    events: Vec<Value>,
}

/// When something began, and how long it took.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: Instant,
    pub duration: Duration,
}

impl Span {
    pub fn since(start: Instant) -> Self {
        Self { start, duration: start.elapsed() }
    }

    /// The nanoseconds from 1970 to its start.
    pub fn epoch_nanos(self) -> u64 {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        now.saturating_sub(self.start.elapsed()).as_nanos() as u64
    }
}

impl Profiler {
    /// Makes the file at once, so that a wrong `prefix` shows before the runs that it is to record.
    pub fn create(prefix: &Path, start: Instant) -> Result<Self> {
        let mut path = prefix.as_os_str().to_owned();
        path.push(format!("_{}.json", Span::since(Instant::now()).epoch_nanos()));
        let path = PathBuf::from(path);
        let file = File::create_new(&path).map_err(|cause| failure(&path, &cause))?;
        Ok(Self { path, file, start, events: Vec::new() })
    }

    pub fn record(&mut self, name: &str, span: Span) {
        self.push("Session", name, span, json!({}));
    }

    /// Lays the steps of a run end to end, since each is timed by itself.
    pub fn record_steps(&mut self, steps: &[StepInfo], provider: &str, mut start: Instant) {
        for (index, step) in steps.iter().enumerate() {
            let Some(duration) = step.seconds.map(Duration::from_secs_f64) else { continue };
            // A label is an operator and a quoted name.
            let label = step.origins.first().and_then(|label| label.split_once(' '));
            let (operator, name) = label.unwrap_or((&step.operation, &step.operation));
            let args = json!({
                "op_name": operator,
                "provider": provider,
                "node_index": index.to_string(),
                "operation": step.operation,
                "kernel": step.kernel,
                "fused_nodes": step.origins,
                "inputs": step.inputs,
                "outputs": step.outputs,
            });
            self.push("Node", &format!("{}_kernel_time", name.trim_matches('"')), Span { start, duration }, args);
            start += duration;
        }
    }

    fn push(&mut self, category: &str, name: &str, span: Span, args: Value) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        if self.events.len() < MAX_EVENTS {
            self.events.push(json!({
                "cat": category,
                "name": name,
                "ph": "X",
                "pid": std::process::id(),
                "tid": THREAD.with(|thread| *thread),
                "ts": span.start.saturating_duration_since(self.start).as_micros() as u64,
                "dur": span.duration.as_micros() as u64,
                "args": args,
            }));
        }
    }

    /// Writes the file, and gives its path.
    pub fn finish(self) -> Result<PathBuf> {
        let mut writer = BufWriter::new(self.file);
        let written =
            serde_json::to_writer(&mut writer, &self.events).map_err(Into::into).and_then(|()| writer.flush());
        written.map_err(|cause| failure(&self.path, &cause)).map(|()| self.path)
    }
}

fn failure(path: &Path, cause: &std::io::Error) -> Error {
    Error::new(Code::Fail, format!("cannot write the profile {}: {cause}", path.display()))
}
