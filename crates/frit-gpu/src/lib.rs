//! Frit on GPUs: the kernel language, the kernels written in it, and the back end that runs programs with them.
//!
//! It calls no vendor's API. A [`Driver`] does that, and everything here serves all drivers alike.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

pub mod backend;
pub mod cache;
mod device;
pub mod driver;
mod kernels;
pub mod lang;
pub mod library;
pub mod print;
pub mod simulator;
pub mod user;

pub use device::{Buffer, Faults, Function, Gpu};
pub use driver::{Capabilities, DeviceInfo, Driver};
pub use print::Language;
