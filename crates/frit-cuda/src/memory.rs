//! The device's memory, and copies to and from it through pinned memory on the host.

use std::collections::VecDeque;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys;
use frit_gpu::driver::{Range, downcast};
use frit_ir::{Bytes, Result};

use crate::context::{Context, check};

/// The bytes of one copy. While the device moves them, the host fills or empties another slot.
const SLOT_BYTES: usize = 1 << 20;

/// With this many slots in flight, a copy waits for the oldest.
const MOST_SLOTS: usize = 16;

/// One thread fills slots more slowly than the bus empties them, so a copy gets a thread for each this many bytes.
const SHARE_BYTES: usize = 8 << 20;
const MOST_THREADS: usize = 4;

pub struct Memory {
    /// Nothing if another library owns the memory.
    owner: Option<Arc<Context>>,
    pub address: sys::CUdeviceptr,
}

impl Memory {
    pub fn zeroed(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (_current, mut address) = (context.enter()?, 0);
        // SAFETY: it writes one address.
        check(unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }, &format!("allocate {}", Bytes(bytes)))?;
        let memory = Self { owner: Some(Arc::clone(context)), address };
        // SAFETY: the allocation has this size.
        check(unsafe { sys::cuMemsetD8Async(address, 0, bytes, context.stream) }, "clear memory").map(|()| memory)
    }

    pub fn foreign(address: sys::CUdeviceptr) -> Self {
        Self { owner: None, address }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the allocation is owned, and no queued work uses it any more.
        self.owner.iter().for_each(|context| context.release(|| unsafe { sys::cuMemFree_v2(self.address) }));
    }
}

/// Where a range starts on the device.
pub fn address(range: &Range) -> Result<sys::CUdeviceptr> {
    Ok(downcast::<Memory>(&range.memory)?.address + range.offset as u64)
}

/// Pinned memory, and an event that follows the last copy which used it.
struct Slot {
    context: Arc<Context>,
    bytes: *mut u8,
    done: sys::CUevent,
}

// SAFETY: the memory and the event belong to the context, not to a thread, and a slot has one owner.
unsafe impl Send for Slot {}

impl Slot {
    /// The context must be current, here and in its other methods.
    fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut bytes, untimed) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: it writes one address.
        check(unsafe { sys::cuMemHostAlloc(&mut bytes, SLOT_BYTES, 0) }, "pin memory on the host")?;
        let mut slot = Self { context: Arc::clone(context), bytes: bytes.cast(), done: ptr::null_mut() };
        // SAFETY: it writes one handle.
        check(unsafe { sys::cuEventCreate(&mut slot.done, untimed) }, "make an event").map(|()| slot)
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the event lives as long as `self`.
        unsafe { sys::cuEventQuery(self.done) == sys::CUresult::CUDA_SUCCESS }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        check(unsafe { sys::cuEventSynchronize(self.done) }, "finish its work")
    }

    /// Marks the end of the copy that has just been queued, with this status.
    fn follow(&self, status: sys::CUresult) -> Result<()> {
        check(status, "copy between the host and the device")?;
        // SAFETY: the event and the stream live as long as `self`.
        check(unsafe { sys::cuEventRecord(self.done, self.context.stream) }, "record an event")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: both are owned, and no queued copy uses them any more. A null event is refused, and does no harm.
        self.context.release(|| unsafe {
            sys::cuEventDestroy_v2(self.done);
            sys::cuMemFreeHost(self.bytes.cast())
        });
    }
}

/// The slots that no thread is using, in the order of their last copies.
#[derive(Default)]
pub struct Staging(Mutex<VecDeque<Slot>>);

impl Staging {
    /// A slot that no copy is using.
    fn take(&self, context: &Arc<Context>) -> Result<Slot> {
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_full = slots.len() >= MOST_SLOTS;
        let oldest = slots.pop_front_if(|oldest| is_full || oldest.is_idle());
        drop(slots);
        oldest.map_or_else(|| Slot::new(context), |slot| slot.wait().map(|()| slot))
    }

    fn give_back(&self, slot: Slot) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push_back(slot);
    }

    /// Queues a copy to the device, and does not wait for it.
    pub fn write(&self, context: &Arc<Context>, to: sys::CUdeviceptr, bytes: &[u8]) -> Result<()> {
        let share = share(bytes.len());
        on_threads(bytes.chunks(share).enumerate(), |(at, bytes)| {
            self.write_share(context, to + (at * share) as u64, bytes)
        })
    }

    /// Waits for the queue, and copies from the device.
    pub fn read(&self, context: &Arc<Context>, from: sys::CUdeviceptr, bytes: &mut [u8]) -> Result<()> {
        let share = share(bytes.len());
        let shares = bytes.chunks_mut(share).enumerate();
        on_threads(shares, |(at, bytes)| self.read_share(context, from + (at * share) as u64, bytes))
    }

    fn write_share(&self, context: &Arc<Context>, to: sys::CUdeviceptr, bytes: &[u8]) -> Result<()> {
        let _current = context.enter()?;
        for (part, to) in bytes.chunks(SLOT_BYTES).zip((to..).step_by(SLOT_BYTES)) {
            let slot = self.take(context)?;
            // SAFETY: the slot is idle and holds a part, and the driver checks the device's range.
            slot.follow(unsafe {
                slot.bytes.copy_from_nonoverlapping(part.as_ptr(), part.len());
                sys::cuMemcpyHtoDAsync_v2(to, slot.bytes.cast(), part.len(), context.stream)
            })?;
            self.give_back(slot);
        }
        Ok(())
    }

    fn read_share(&self, context: &Arc<Context>, from: sys::CUdeviceptr, bytes: &mut [u8]) -> Result<()> {
        let _current = context.enter()?;
        let finish = |(slot, part): (Slot, &mut [u8])| {
            slot.wait()?;
            // SAFETY: the copy that has just ended wrote this many bytes to the slot.
            unsafe { slot.bytes.copy_to_nonoverlapping(part.as_mut_ptr(), part.len()) };
            self.give_back(slot);
            Ok(())
        };
        let mut in_flight = None;
        for (part, from) in bytes.chunks_mut(SLOT_BYTES).zip((from..).step_by(SLOT_BYTES)) {
            let slot = self.take(context)?;
            // SAFETY: the slot is idle and holds a part, and the driver checks the device's range.
            slot.follow(unsafe { sys::cuMemcpyDtoHAsync_v2(slot.bytes.cast(), from, part.len(), context.stream) })?;
            in_flight.replace((slot, part)).map_or(Ok(()), finish)?;
        }
        in_flight.map_or(Ok(()), finish)
    }
}

/// The bytes of a copy that one thread takes.
fn share(bytes: usize) -> usize {
    bytes.div_ceil(MOST_THREADS).max(SHARE_BYTES).next_multiple_of(SLOT_BYTES)
}

/// Copies each share, on as many threads as can be started.
fn on_threads<T>(
    mut shares: impl ExactSizeIterator<Item = T> + Send,
    copy: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let count = shares.len();
    if count < 2 {
        return shares.try_for_each(copy);
    }
    let shares = Mutex::new(shares);
    let work =
        || std::iter::from_fn(|| shares.lock().unwrap_or_else(PoisonError::into_inner).next()).try_for_each(&copy);
    std::thread::scope(|scope| {
        let others: Vec<_> =
            (1..count).filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        let own = work();
        others
            .into_iter()
            .try_for_each(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .and(own)
    })
}
