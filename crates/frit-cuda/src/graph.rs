//! Recordings, as CUDA graphs.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys;
use frit_gpu::driver::{Command, downcast};
use frit_ir::Result;

use crate::context::{Context, check};
use crate::launch::{Function, Launcher};
use crate::memory::address;
use crate::order::{Access, predecessors};

/// Held during a capture, and while waiting for a whole context: the driver refuses to do both at once.
pub static CAPTURE: Mutex<()> = Mutex::new(());

pub struct Graph {
    context: Arc<Context>,
    /// An executable graph must not be launched from two threads at once.
    executable: Mutex<sys::CUgraphExec>,
}

// SAFETY: a graph belongs to the context, not to a thread, and the lock orders its uses.
unsafe impl Send for Graph {}
// SAFETY: the lock orders the uses of a graph.
unsafe impl Sync for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        let executable = *self.executable.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the graph is owned, and no queued work uses it any more.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(executable) });
    }
}

impl Graph {
    pub fn record(context: &Arc<Context>, commands: &[Command]) -> Result<Self> {
        // Capturing on a stream of its own leaves the device's queue to the other threads.
        let (current, _alone) = (context.enter()?, CAPTURE.lock().unwrap_or_else(PoisonError::into_inner));
        let (stream, mut graph, mut executable) = (current.new_stream()?, ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is current, and the stream captures. It and the graph are destroyed once, on every path.
        unsafe {
            let captured = check(sys::cuStreamBeginCapture_v2(stream, mode), "start a recording").and_then(|()| {
                let enqueued = capture(commands, stream);
                enqueued.and(check(sys::cuStreamEndCapture(stream, &mut graph), "end a recording"))
            });
            let made = captured.and_then(|()| {
                check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0), "prepare a recording")
            });
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            sys::cuStreamDestroy_v2(stream);
            made?;
        }
        Ok(Self { context: Arc::clone(context), executable: executable.into() })
    }

    /// # Safety
    /// Its kernels and their memory must be alive, and each must stay inside its ranges.
    pub unsafe fn replay(&self) -> Result<()> {
        let _current = self.context.enter()?;
        let executable = self.executable.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: each command's kernel stays inside its ranges, which outlive the graph's replays.
        check(unsafe { sys::cuGraphLaunch(*executable, self.context.stream) }, "replay a recording")
    }
}

fn accesses(command: &Command) -> Result<Vec<Access>> {
    let ranges = command.buffers.iter().zip(&downcast::<Function>(&command.function)?.buffers);
    let access = |start, bytes, writes| Access { bytes: start..start + bytes as u64, writes };
    ranges.map(|(range, slot)| Ok(access(address(range)?, range.bytes, slot.written))).collect()
}

/// Adds each command behind those that it depends on.
///
/// # Safety
/// The context must be current, and `stream` must be capturing.
unsafe fn capture(commands: &[Command], stream: sys::CUstream) -> Result<()> {
    let predecessors = predecessors(&commands.iter().map(accesses).collect::<Result<Vec<_>>>()?);
    // For each command that a later one returns to, its last nodes. A library's matmul may be several.
    let (mut launcher, mut ends) = (Launcher::new(stream), Vec::<Vec<sys::CUgraphNode>>::new());
    let replace = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
    for (command, earlier) in commands.iter().zip(predecessors) {
        let (mut status, mut nodes, mut count) =
            (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, ptr::null(), 0);
        let (id, graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: captured launches do not run. The nodes are this capture's, and the driver's list of them is copied
        // before the stream is used again.
        unsafe {
            if earlier.iter().any(|&other| other + 1 != ends.len()) {
                let mut awaited: Vec<_> = earlier.iter().flat_map(|&other| ends[other].iter().copied()).collect();
                let status =
                    sys::cuStreamUpdateCaptureDependencies(stream, awaited.as_mut_ptr(), awaited.len(), replace);
                check(status, "branch in a recording")?;
            }
            launcher.enqueue(command)?;
            let found = sys::cuStreamGetCaptureInfo_v2(stream, &mut status, id, graph, &mut nodes, &mut count);
            check(found, "follow a recording")?;
            ends.push((0..count).map(|at| nodes.add(at).read()).collect());
        }
    }
    Ok(())
}
