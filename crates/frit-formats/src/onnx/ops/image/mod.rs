//! Operators on tensors of shape `[batch, channels, space..]`.

pub(super) mod blocks;
pub(super) mod conv;
pub(super) mod pool;
pub(super) mod regions;
pub(super) mod resize;
pub(super) mod sample;
pub(super) mod suppress;
mod taps;
pub(super) mod window;
