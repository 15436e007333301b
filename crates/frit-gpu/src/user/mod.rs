//! Users' own kernels, and a way to launch, record and replay them that no argument can make unsafe.
//!
//! A [`Launch`] is the proof. Only the two kinds of kernel make one: an [`Elementwise`] kernel, whose indices are
//! written here and follow from shapes that are checked here, and a [`General`] one, which checks each of its own.

mod elementwise;
mod general;
mod queue;

pub use elementwise::Elementwise;
pub use general::{Declared, General, Instance, Role};
pub use queue::{Launch, Queue, Recorder, Recording, refuse_while_recording};

use frit_ir::{Result, ensure};

use crate::backend::DeviceTensor;

/// The number of a tensor's elements, if a kernel's 32-bit indices can count them.
fn element_count(tensor: &DeviceTensor) -> Result<usize> {
    let count = tensor.buffer().bytes() / tensor.dtype().size();
    ensure!(
        count <= i32::MAX as usize,
        Unsupported,
        "a tensor has {count} elements, and kernels index fewer than 2^31"
    );
    Ok(count)
}
