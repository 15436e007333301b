//! Frit's typed graph and its reference interpreter.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("Frit reads weights in place, and they are little-endian");

mod attention;
mod builder;
mod check;
mod dim;
mod dtype;
mod error;
pub mod eval;
mod expr;
mod graph;
mod infer;
mod layers;
mod limits;
mod linear;
mod message;
mod minifloat;
mod op;
mod paged;
pub mod quant;
mod scalar;
mod signature;
mod size_text;
mod strings;
mod tensor;
#[cfg(test)]
mod tests;
mod text;
mod types;
mod verify;

pub use attention::{Attention, AttentionOperands, ZeroRows};
pub use check::{Assumptions, Check, Relation};
pub use dim::{Dim, Sizes, Symbol};
pub use dtype::{DType, Element};
pub use error::{Context, Error, ErrorKind, Result, formatted_error};
pub use expr::{Binary, Expr, ExprBuilder, Instr, Operand, Reg, Unary};
pub use graph::{Graph, Node, Port, Value};
pub use infer::infer;
pub use layers::Layer;
pub use limits::{Bytes, Limits, MAX_RANK, interruptibly};
pub use linear::{Encoding, Linear, LinearOperands, Matrix};
pub use message::Message;
pub use op::{CustomOp, Op, PadMode, Reduction, Results, RowOp, Shared, Window};
pub use paged::{HeadOperands, HeadTransform, PAGE, Pairing};
pub use scalar::Scalar;
pub use signature::Signature;
pub use size_text::parse_size;
pub use strings::{StringList, StringPool, StringsBuilder};
pub use tensor::{Literal, Storage, Tensor, byte_size};
pub use text::List;
pub use types::TensorType;
