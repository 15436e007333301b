//! The `frit` command, run as a user runs it.

mod against;
mod bad_input;
mod commands;
#[cfg(all(feature = "gpu", feature = "segment"))]
mod flags;
#[cfg(feature = "hub")]
mod hub;
#[cfg(target_os = "linux")]
mod memory;
mod mock_hub;
mod models;
mod shell;
