//! Frit compiles a tensor graph once, and runs it at any sizes.
//!
//! A [`Model`] comes from an ONNX file or from a [`Graph`] built in code. Compiling it for a [`Device`] gives a
//! [`Program`], which holds the weights and is shared between threads. Each thread runs it in a [`Session`] of its own.
//!
//! ```no_run
//! use frit::{Device, Model, Profile, Tensor};
//!
//! let program = Model::open("model.onnx")?.compile(Device::Cpu, Profile::default())?;
//! let mut session = program.session();
//! let ids = Tensor::new(&[1, 3], vec![101i64, 7592, 102])?;
//! let outputs = session.run([("input_ids", ids.view())])?;
//! let hidden = outputs.get("last_hidden_state")?.values::<f32>()?;
//! # Ok::<(), frit::Error>(())
//! ```
//!
//! # Stability
//!
//! What these pages show follows semantic versioning. Hidden items do not, nor do the crates that this one is built
//! from, such as `frit-ir`. The wording of messages and explanations may change, and so may the last bits of a result.
//! The only types of another project that appear here are `f16` and `bf16` of `half` 2, which are [`Element`]s.
//! What that trait requires beyond the standard traits is hidden, and may change.

#![deny(unsafe_code)]

#[cfg(feature = "checkpoint")]
mod checkpoint;
mod custom;
mod data;
#[cfg(feature = "checkpoint")]
pub mod decoder;
mod device;
mod dim;
mod explain;
mod fusion;
#[cfg(feature = "gpu")]
pub mod gpu;
mod graph;
pub mod kernel;
mod loader;
mod matrix_market;
mod model;
mod port;
mod profile;
mod program;
mod reference;
mod session;
mod tensor;

#[cfg(feature = "checkpoint")]
pub use checkpoint::Checkpoint;
pub use custom::{Attribute, CustomNode, Operator};
pub use data::{AsInput, Data, Outputs};
pub use device::{Device, DeviceInfo, devices};
pub use dim::Dim;
pub use explain::{Engine, Explanation, StepInfo};
pub use frit_compiler::Precision;
pub use frit_formats::onnx::Metadata;
pub use frit_ir::{DType, Element, Error, ErrorKind, Result};
pub use fusion::{Fusion, FusionKind, Saving};
pub use graph::{Edges, Graph, PadMode, Reduce, Sparse, Value, Window};
pub use kernel::Kernel;
pub use loader::Loader;
pub use matrix_market::MatrixMarket;
pub use model::Model;
pub use port::{Axis, Port};
pub use profile::Profile;
pub use program::Program;
pub use session::{CancelToken, Session, SessionPool};
pub use tensor::{Tensor, TensorView};

/// Not part of the API: it lets Frit's diagnostic tools and tests see the compiler's own types, and any release may change or remove any of it.
#[doc(hidden)]
pub mod __private {
    pub use crate::data::{from_onnx, to_onnx};
    pub use crate::device::describe_host;
    pub use crate::explain::node_labels;
    #[cfg(feature = "gpu")]
    pub use crate::gpu::{launch::time_recording, tensor::device_buffer};
    pub use crate::model::model_from_ir;
    pub use crate::port::declared_type;
    pub use crate::program::{backend, compile_within};
    #[cfg(feature = "gpu")]
    pub use crate::session::repeat_on_device;
    pub use crate::session::{Lowered, inspect, lowered};
    pub use crate::tensor::{from_ir, to_ir};
}

/// The manual's Rust examples, as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../guide/README.md")]
    struct Readme;

    #[doc = include_str!("../guide/rust.md")]
    struct Rust;

    #[doc = include_str!("../guide/graphs.md")]
    struct Graphs;

    #[cfg(feature = "gpu")]
    #[doc = include_str!("../guide/gpu.md")]
    struct Gpus;

    #[cfg(feature = "gpu")]
    #[doc = include_str!("../guide/kernels.md")]
    struct Kernels;
}
