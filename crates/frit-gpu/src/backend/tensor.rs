//! A tensor that stays on the device.

use frit_compiler::TensorRef;
use frit_ir::{DType, Limits, Result, Tensor, byte_size, ensure};

use super::Generation;
use crate::{Buffer, Gpu};

/// A dense tensor in a GPU's memory. It keeps that memory when it is given a smaller shape.
pub struct DeviceTensor {
    dtype: DType,
    shape: Vec<usize>,
    allocation: Buffer,
    /// The start of the allocation.
    elements: Buffer,
    generation: Generation,
}

impl DeviceTensor {
    /// A tensor of zeros.
    pub fn zeros(gpu: &Gpu, dtype: DType, shape: &[usize]) -> Result<Self> {
        let allocation = gpu.allocate(byte_size(dtype, shape)?)?;
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            elements: allocation.clone(),
            allocation,
            generation: Generation::default(),
        })
    }

    /// A tensor in `buffer`, which it must fill.
    pub fn in_buffer(buffer: Buffer, dtype: DType, shape: &[usize]) -> Result<Self> {
        ensure!(byte_size(dtype, shape)? == buffer.bytes(), Internal, "a tensor does not fill its buffer");
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            elements: buffer.clone(),
            allocation: buffer,
            generation: Generation::default(),
        })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements.
    pub fn buffer(&self) -> &Buffer {
        &self.elements
    }

    /// What tells later whether it still has this type and shape, and so this memory.
    pub fn generation(&self) -> Generation {
        self.generation.clone()
    }

    /// The bytes that it holds, which may be more than its elements take.
    pub fn capacity(&self) -> usize {
        self.allocation.bytes()
    }

    /// Gives it another type and shape, and arbitrary contents. Says whether it had to move.
    pub fn reset(&mut self, dtype: DType, shape: &[usize]) -> Result<bool> {
        let bytes = byte_size(dtype, shape)?;
        if (dtype, shape) != (self.dtype, &self.shape[..]) {
            self.generation.end();
        }
        let moves = bytes > self.capacity();
        if moves {
            self.allocation = allocate_roomy(self.allocation.gpu(), self.capacity(), bytes)?;
        }
        (self.dtype, self.elements) = (dtype, self.allocation.slice(0, bytes)?);
        shape.clone_into(&mut self.shape);
        Ok(moves)
    }

    /// Makes it a copy of `source`. Says whether it had to move.
    pub fn write(&mut self, source: TensorRef<'_>) -> Result<bool> {
        let moved = self.reset(source.dtype, source.shape)?;
        ensure!(source.bytes.len() == self.elements.bytes(), Internal, "a tensor's bytes do not fill its shape");
        self.elements.write(0, source.bytes).map(|()| moved)
    }
}

impl frit_compiler::DeviceTensor for DeviceTensor {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn read(&self, target: &mut Tensor, limits: &Limits) -> Result<()> {
        target.reset(self.dtype, &self.shape, limits)?;
        self.elements.read(0, target.bytes_mut()?)
    }
}

/// At least `bytes`, in place of `outgrown`. Sizes that creep up, as in decoding, would otherwise move on every run.
pub fn allocate_roomy(gpu: &Gpu, outgrown: usize, bytes: usize) -> Result<Buffer> {
    gpu.allocate(bytes.max(outgrown.saturating_add(outgrown / 4))).or_else(|_| gpu.allocate(bytes))
}
