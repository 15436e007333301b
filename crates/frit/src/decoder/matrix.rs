//! Weights that kernels read in the format that they are stored in.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use frit_ir::quant::QuantFormat;
use frit_ir::{CustomOp, Encoding, Limits, Linear, List, Op, Results, Shared, Tensor, TensorType, bail, ensure};

use crate::{Checkpoint, DType, Graph, Result, Value};

/// The weights of a linear layer, `[outputs, inputs]`, or of its experts, `[experts, outputs, inputs]`.
///
/// They stay `f32`, `f16`, `bf16` or block-quantized in memory, on every device. Cloning is cheap.
#[derive(Clone)]
pub struct Matrix {
    shape: Vec<usize>,
    /// The one tensor, or one for each expert.
    parts: Vec<Tensor>,
    /// That of the parts.
    format: Option<&'static QuantFormat>,
    /// What quantizes them when a program is loaded. Clones share it, so a tied embedding is quantized once.
    quantizer: Option<Arc<Quantizer>>,
}

impl Checkpoint {
    /// The tensor called `name`, as the weights of a layer.
    ///
    /// # Errors
    /// When there is none, or it is no matrix or stack of matrices, of floats or blocks.
    pub fn matrix(&self, name: &str) -> Result<Matrix> {
        let (tensor, format) = self.entry(name)?;
        let (mut shape, dtype) = (tensor.shape().to_vec(), tensor.dtype());
        let fits = matches!(shape.len(), 2 | 3) && !shape.contains(&0);
        ensure!(fits, Invalid, "tensor {name:?} has the shape {}, and is no matrix", List(&shape));
        let is_float = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        ensure!(format.is_some() || is_float, Unsupported, "tensor {name:?} is {dtype}, and not f32, f16 or bf16");
        if let Some((format, row)) = format.zip(shape.last_mut()) {
            *row = *row / format.bytes() * format.block();
        }
        Ok(Matrix { shape, parts: vec![tensor.0.clone()], format: *format, quantizer: None })
    }
}

impl Matrix {
    /// The length of each axis, in weights.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether it is block-quantized.
    pub fn is_quantized(&self) -> bool {
        self.format.is_some() || self.quantizer.is_some()
    }

    /// The weights of some of its outputs, without a copy.
    ///
    /// # Errors
    /// When it has no such outputs.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let mut parts = Vec::new();
        for part in &self.parts {
            let experts = if part.rank() == 3 { part.shape()[0] } else { 1 };
            for expert in 0..experts {
                let matrix = if part.rank() == 3 { part.rows(expert..expert + 1)? } else { part.clone() };
                parts.push(matrix.reshaped(&part.shape()[part.rank() - 2..])?.rows(rows.clone())?);
            }
        }
        let mut shape = self.shape.clone();
        shape[self.shape.len() - 2] = rows.len();
        Ok(Self { shape, parts, ..self.clone() })
    }

    /// The weights of a layer's experts, from a matrix for each.
    ///
    /// # Errors
    /// When there is none, or they differ in shape or format.
    pub fn stack(experts: &[Self]) -> Result<Self> {
        let Some(first) = experts.first() else { bail!(Invalid, "there are no experts") };
        let kind = |matrix: &Self| (matrix.shape.clone(), matrix.parts[0].dtype(), matrix.encoding());
        let agree = first.shape.len() == 2 && experts.iter().all(|expert| kind(expert) == kind(first));
        ensure!(agree, Invalid, "experts must be matrices of one shape and one format");
        let parts = experts.iter().map(|expert| expert.parts[0].clone()).collect();
        Ok(Self { shape: [&[experts.len()], &first.shape[..]].concat(), parts, ..first.clone() })
    }

    /// The same weights in a GGUF format such as `"q4_k"`. They are rounded to it when a program is loaded.
    ///
    /// # Errors
    /// When there is no such format, its blocks don't fill the rows, or the weights are quantized already.
    pub fn quantized(&self, format: &str) -> Result<Self> {
        let (format, inputs) = (QuantFormat::named(format)?, self.shape[self.shape.len() - 1]);
        ensure!(!format.is_bare(), Unsupported, "{format} is no GGUF format");
        ensure!(!self.is_quantized(), Invalid, "the weights are quantized already");
        ensure!(inputs % format.block() == 0, Invalid, "rows of {inputs} are not whole blocks of {format}");
        Ok(Self { quantizer: Some(Arc::new(Quantizer(format))), ..self.clone() })
    }

    fn encoding(&self) -> Encoding {
        self.quantizer.as_ref().map(|quantizer| quantizer.0).or(self.format).map_or(Encoding::Floats, Encoding::Blocks)
    }

    fn add_to(&self, g: &mut frit_ir::Graph) -> Result<frit_ir::Value> {
        let parts = self.parts.iter().map(|part| g.constant(part.clone())).collect::<Result<Vec<_>>>()?;
        let (mut shape, joined) = (self.shape.clone(), g.concat(&parts, 0)?);
        let last = shape.len() - 1;
        shape[last] = self.parts[0].shape()[self.parts[0].rank() - 1];
        let stored = g.reshape(joined, &TensorType::new(DType::U8, shape.iter().copied()).shape)?;
        let Some(quantizer) = self.quantizer.clone() else { return Ok(stored) };
        let types = vec![TensorType::new(DType::U8, quantizer.shape_of_blocks(&shape))];
        let results = Results { types, ..Results::default() };
        Ok(g.add(Op::Custom { operator: Shared(quantizer), results }, &[stored])?.output())
    }

    /// A file that is quantized asks for 8-bit activations, as llama.cpp runs it with them.
    fn layer(&self) -> Linear {
        Linear { allows_int8: self.format.is_some(), ..Linear::new(self.encoding()) }
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = self.encoding().format().map_or(self.parts[0].dtype().name(), QuantFormat::name);
        write!(f, "{stored}{}", List(&self.shape))
    }
}

struct Quantizer(&'static QuantFormat);

impl Quantizer {
    fn shape_of_blocks(&self, weights: &[usize]) -> Vec<usize> {
        let mut shape = weights.to_vec();
        shape[weights.len() - 1] = shape[weights.len() - 1] / self.0.block() * self.0.bytes();
        shape
    }
}

impl CustomOp for Quantizer {
    fn name(&self) -> &str {
        "quantize"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        /// The blocks that are widened to `f32` at a time.
        const BLOCKS: usize = 4096;
        let (format, count) = (self.0, inputs[0].count() / self.0.block());
        let weights = inputs[0].reshaped(&[count, format.block()])?;
        let mut blocks = Tensor::zeros(DType::U8, &self.shape_of_blocks(inputs[0].shape()), limits)?;
        for (first, target) in (0..).step_by(BLOCKS).zip(blocks.bytes_mut()?.chunks_mut(BLOCKS * format.bytes())) {
            let stored = weights.rows(first..count.min(first + BLOCKS))?;
            let wide = stored.cast(DType::F32, limits)?;
            let wide = wide.values::<f32>()?;
            ensure!(
                wide.iter().all(|weight| weight.is_finite()),
                Invalid,
                "a weight that is not finite can't be quantized"
            );
            format.encode(&wide, target);
            stored.release();
            limits.check_time()?;
        }
        Ok(vec![blocks])
    }
}

/// Layers whose weights are a [`Matrix`]. Their activations are `f32`.
impl Graph {
    /// `x [.., inputs]` times the transpose of `weights`.
    ///
    /// If those come from a quantized file, `x` may be rounded to 8 bits, with a scale for each 32 neighbors.
    pub fn project(&mut self, x: Value, weights: &Matrix) -> Result<Value> {
        self.build([x], |g, [x]| weights.add_to(g).and_then(|stored| g.linear(weights.layer(), x, &[stored])))
    }

    /// The same, where each row of `x [rows, inputs]` takes the expert that its element of `experts`, an `i32` vector, names.
    pub fn project_by_expert(&mut self, x: Value, weights: &Matrix, experts: Value) -> Result<Value> {
        self.build([x, experts], |g, [x, experts]| {
            let stored = weights.add_to(g)?;
            g.linear(Linear { has_experts: true, ..weights.layer() }, x, &[stored, experts])
        })
    }

    /// The row of `table` for each of `ids`. An id that is out of range fails the run.
    pub fn embed(&mut self, table: &Matrix, ids: Value) -> Result<Value> {
        self.build([ids], |g, [ids]| {
            let rows = table.add_to(g).and_then(|stored| g.gather(stored, ids, 0))?;
            match table.encoding().format() {
                Some(format) => g.dequantize(rows, format),
                None => g.cast(rows, DType::F32),
            }
        })
    }
}
