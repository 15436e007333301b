//! Matmuls, of floats and of bytes.

use std::sync::Arc;

use frit_compiler::{Program, Step};
use frit_ir::{DType, Result};
use frit_simd::gemm::{Gemm, Gemv, GenericGemm, Int8Spec, PackedInt8, Rhs, RowProduct};
use frit_simd::microkernel::{MicroKernel, Operands, Storage};
use frit_simd::prepack::{MatrixSource, PackedMatrix};
use frit_simd::{Kernel, Layout};

use super::{Bound, Prepared};
use crate::weights::{Elements, Loader};
use crate::{Machine, out_of_memory};

/// A matmul, with its right side if that is a weight.
struct Product<T>(Option<Arc<Weights<T>>>);

/// A matmul with few columns, with those if they are weights.
struct FewColumns(Option<Arc<PackedMatrix>>);

/// A stack of packed matrices, in which one that repeats is there once.
struct Weights<T> {
    matrix: Arc<T>,
    batch_strides: Vec<isize>,
}

/// A matmul of any type but bytes.
pub fn prepare(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Option<Box<dyn Prepared>>> {
    // Mixed precision narrows only the left side.
    let dtype = step.inputs[1].dtype;
    if dtype != DType::F32 {
        return Ok(GenericGemm::takes(dtype).then(|| Box::new(bind_generic) as _));
    }
    let Machine { isa, pool, allows_bf16, .. } = loader.machine;
    if let [batch @ .., k, n] = &step.inputs[1].shape[..]
        && k.as_usize().zip(n.as_usize()).is_some_and(|(k, n)| Gemv::suits(isa, k, n))
        && step.inputs[0].has_dense_rows()
    {
        let pack = |Elements { bytes, offset, layout, .. }: Elements<'_>| {
            let [k, n] = [2, 1].map(|back| layout.rank() - back);
            let layout = &Layout {
                shape: vec![layout.shape[n], layout.shape[k]],
                strides: vec![layout.strides[n], layout.strides[k]],
            };
            let source = MatrixSource { bytes, storage: Storage::F32, offset, layout, batch_axes: 1 };
            let columns = PackedMatrix::new(isa, &source, pool).map_err(out_of_memory)?;
            let size = columns.bytes();
            Ok((columns, size))
        };
        let is_one_matrix = batch.iter().all(|length| *length == 1);
        let weights = if is_one_matrix { loader.pack(program, &step.inputs[1], "columns", pack)? } else { None };
        return Ok(Some(Box::new(FewColumns(weights))));
    }
    let pack = if allows_bf16 { PackedMatrix::rounded } else { PackedMatrix::compact };
    let weights = loader.pack(program, &step.inputs[1], "", |Elements { bytes, offset, layout, .. }| {
        let (layout, batch_strides) = distinct_matrices(layout);
        let batch_axes = batch_strides.len();
        let source = MatrixSource { bytes, storage: Storage::F32, offset, layout: &layout, batch_axes };
        let matrix = Arc::new(pack(isa, &source, pool).map_err(out_of_memory)?);
        let size = matrix.bytes();
        Ok((Weights { matrix, batch_strides }, size))
    })?;
    Ok(Some(Box::new(Product(weights))))
}

fn bind_generic(bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
    let (machine, c) = (bound.machine, &bound.outputs[0]);
    let [a, b] = [0, 1].map(|input| with_batch_of(&bound.inputs[input], c));
    Ok(Box::new(GenericGemm::new(machine.isa, bound.step.inputs[0].dtype, [&a, &b, c], machine.threads())))
}

/// A matmul of bytes.
pub fn prepare_bytes(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Box<dyn Prepared>> {
    let Machine { isa, pool, .. } = loader.machine;
    let weights = loader.pack(program, &step.inputs[1], "", |Elements { dtype, bytes, offset, layout }| {
        let (layout, batch_strides) = distinct_matrices(layout);
        let matrix = PackedInt8::new(isa, bytes, offset, &layout, dtype == DType::I8, pool);
        let matrix = Arc::new(matrix.map_err(out_of_memory)?);
        let size = matrix.bytes();
        Ok((Weights { matrix, batch_strides }, size))
    })?;
    Ok(Box::new(Product(weights)))
}

/// The view without its repeated matrices, and the matrices from one position to the next along each batch axis.
fn distinct_matrices(mut layout: Layout) -> (Layout, Vec<isize>) {
    let axes = layout.rank() - 2;
    for (length, &stride) in layout.shape[..axes].iter_mut().zip(&layout.strides) {
        *length = if stride == 0 { (*length).min(1) } else { *length };
    }
    let dense = Layout::dense(&layout.shape[..axes]);
    let strides = dense.shape.iter().zip(dense.strides).map(|(&length, stride)| if length == 1 { 0 } else { stride });
    (layout, strides.collect())
}

/// `view` with the batch axes of `out`, which it may have to be repeated along.
pub(super) fn with_batch_of(view: &Layout, out: &Layout) -> Layout {
    let axes = out.rank() - 2;
    repeated(view, &[&out.shape[..axes], &view.shape[axes..]].concat())
}

/// `view` with its axes of length 1 repeated to `shape`.
pub(super) fn repeated(view: &Layout, shape: &[usize]) -> Layout {
    let strides = view.shape.iter().zip(&view.strides).map(|(&length, &stride)| if length == 1 { 0 } else { stride });
    Layout { shape: shape.to_vec(), strides: strides.collect() }
}

impl Prepared for FewColumns {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, c) = (bound.machine, &bound.outputs[0]);
        let [a, b] = [0, 1].map(|input| with_batch_of(&bound.inputs[input], c));
        Ok(Box::new(Gemv::new(machine.isa, [&a, &b, c], self.0.clone(), bound.epilogue()?, machine.threads())))
    }

    fn holds(&self, position: usize) -> bool {
        position == 1 && self.0.is_some()
    }
}

impl Prepared for Product<PackedMatrix> {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, out) = (bound.machine, &bound.outputs[0]);
        let (left, epilogue) = (with_batch_of(&bound.inputs[0], out), bound.epilogue()?);
        let gemm = if bound.step.inputs[0].dtype == DType::BF16 { Gemm::of_bf16 } else { Gemm::new };
        let right = match self.0.as_deref() {
            Some(Weights { matrix, .. }) if RowProduct::suits([&left, out], matrix, &epilogue) => {
                return Ok(Box::new(RowProduct::new([&left, out], matrix.clone(), epilogue)));
            }
            Some(weights) => Rhs::Packed(weights.matrix.clone(), weights.batch_strides.clone()),
            None => Rhs::Operand(with_batch_of(&bound.inputs[1], out)),
        };
        Ok(Box::new(gemm(machine.isa, &left, right, out, epilogue, machine.threads())))
    }

    fn holds(&self, position: usize) -> bool {
        position == 1 && self.0.is_some()
    }
}

impl Prepared for Product<PackedInt8> {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        let (machine, out) = (bound.machine, &bound.outputs[0]);
        let is_signed = |position: usize| bound.step.inputs[position].dtype == DType::I8;
        let b = match self.0.as_deref() {
            Some(weights) => Rhs::PackedInt8(weights.matrix.clone(), weights.batch_strides.clone()),
            None => Rhs::Operand(with_batch_of(&bound.inputs[1], out)),
        };
        let parameters: Vec<_> = bound.inputs[2..].iter().map(|view| repeated(view, &out.shape)).collect();
        let spec = Int8Spec {
            kernel: MicroKernel::best(machine.isa, Operands::Int8),
            signed: [0, 1].map(is_signed),
            a_zero: &parameters[0],
            b_zero: &parameters[1],
            scale: parameters.get(2),
            im2col: None,
            is_symmetric: false,
        };
        let a = with_batch_of(&bound.inputs[0], out);
        Ok(Box::new(Gemm::int8(machine.isa, &a, b, out, &spec, bound.epilogue()?, machine.threads())))
    }

    fn holds(&self, position: usize) -> bool {
        position == 1 && self.0.is_some()
    }
}

#[cfg(test)]
mod tests {
    use frit_ir::{Binary, DType, Graph, Op, Tensor, TensorType, Unary, Value};
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use crate::testing::{assert_matches_reference, random};

    struct Model {
        graph: Graph,
        inputs: Vec<Tensor>,
        rng: SmallRng,
    }

    impl Model {
        fn new() -> Self {
            Self { graph: Graph::new(), inputs: Vec::new(), rng: SmallRng::seed_from_u64(7) }
        }

        fn random(&mut self, is_weight: bool, dtype: DType, shape: &[usize]) -> Value {
            let tensor = random(&mut self.rng, dtype, shape);
            if is_weight {
                return self.graph.constant(tensor).unwrap();
            }
            let value = self.graph.input(format!("x{}", self.inputs.len()), TensorType::of(&tensor)).unwrap();
            self.inputs.push(tensor);
            value
        }

        /// Random bytes minus a random zero point, in `wide`.
        fn centered(&mut self, is_weight: bool, [narrow, wide]: [DType; 2], shape: &[usize], zero: &[usize]) -> Value {
            let [bytes, zero] = [shape, zero].map(|shape| {
                let bytes = self.random(is_weight, narrow, shape);
                self.graph.cast(bytes, wide).unwrap()
            });
            self.graph.binary(Binary::Sub, bytes, zero).unwrap()
        }

        fn scaled(&mut self, x: Value, is_weight: bool, shape: &[usize]) -> Value {
            let (x, scale) = (self.graph.cast(x, DType::F32).unwrap(), self.random(is_weight, DType::F32, shape));
            self.graph.binary(Binary::Mul, x, scale).unwrap()
        }

        /// Checks the result, and gives the step that has the matmul.
        fn check(mut self, result: Value) -> String {
            self.graph.output("y", result);
            let steps = assert_matches_reference(&self.graph, &self.inputs).steps;
            steps
                .into_iter()
                .map(|step| step.operation)
                .find(|operation| operation.contains("matmul") || operation.contains("linear"))
                .unwrap()
        }
    }

    #[test]
    fn few_columns_and_other_types_have_kernels_of_their_own() {
        use DType::{F32, F64, I32, I64, U32, U64};
        let shapes: [(&[usize], &[usize]); 5] = [
            (&[203, 67], &[67, 1]),
            (&[2, 1, 5, 130], &[3, 130, 2]),
            (&[101, 300], &[300, 11]),
            (&[7, 0], &[0, 3]),
            (&[1, 64], &[64, 1]),
        ];
        for (dtype, (left, right)) in
            [F32, F64, I32, I64, U32, U64].into_iter().flat_map(|dtype| shapes.map(|shapes| (dtype, shapes)))
        {
            for is_weight in [false, true] {
                let mut model = Model::new();
                let (a, b) = (model.random(false, dtype, left), model.random(is_weight, dtype, right));
                let product = model.graph.matmul(a, b).unwrap();
                let shape = model.graph.shape(product).iter().map(|dim| dim.as_usize().unwrap()).collect::<Vec<_>>();
                let residual = model.random(false, dtype, &shape);
                let sum = model.graph.binary(Binary::Add, product, residual).unwrap();
                let result =
                    model.graph.move_axis(sum, shape.len() - 2, shape.len() - 1 - usize::from(is_weight)).unwrap();
                model.check(result);
            }
        }
    }

    #[test]
    fn floats_broadcast_and_take_an_epilogue() {
        let shapes: [(&[usize], &[usize]); 4] =
            [(&[2, 7, 19], &[70, 19]), (&[2, 1, 7, 19], &[3, 70, 19]), (&[1, 19], &[2, 70, 19]), (&[7, 0], &[70, 0])];
        for ((left, right), is_weight) in shapes.into_iter().flat_map(|shapes| [(shapes, true), (shapes, false)]) {
            let mut model = Model::new();
            let (a, b) = (model.random(false, DType::F32, left), model.random(is_weight, DType::F32, right));
            let bias = model.random(true, DType::F32, &[70]);
            let b = model.graph.move_axis(b, right.len() - 1, right.len() - 2).unwrap();
            let product = model.graph.matmul(a, b).unwrap();
            let biased = model.graph.binary(Binary::Add, product, bias).unwrap();
            let result = model.graph.unary(Unary::Gelu, biased).unwrap();
            assert!(model.check(result).contains("gelu"));
        }
    }

    #[test]
    fn centered_bytes_are_multiplied_as_bytes() {
        let zeros: [(&[usize], &[usize]); 3] = [(&[], &[70]), (&[7, 1], &[]), (&[2, 1, 1], &[1, 70])];
        for (left_zero, right_zero) in zeros {
            for (narrow, is_weight, is_scaled) in [(DType::U8, false, false), (DType::I8, true, true)] {
                let mut model = Model::new();
                let a = model.centered(false, [DType::U8, DType::I32], &[2, 7, 19], left_zero);
                let b = model.centered(is_weight, [narrow, DType::I32], &[19, 70], right_zero);
                let product = model.graph.matmul(a, b).unwrap();
                let result = if is_scaled { model.scaled(product, false, &[70]) } else { product };
                assert_eq!(model.check(result), Op::Int8MatMul.name());
            }
        }
    }

    #[test]
    fn small_weights_stay_bytes_too() {
        let mut model = Model::new();
        let a = model.centered(false, [DType::U8, DType::I32], &[3, 8], &[]);
        let b = model.centered(true, [DType::I8, DType::I32], &[8, 4], &[4]);
        let product = model.graph.matmul(a, b).unwrap();
        assert_eq!(model.check(product), Op::Int8MatMul.name());
    }

    #[test]
    fn qdq_weights_stay_quantized_if_their_blocks_suit() {
        let cases: [(DType, &[usize], &[usize], &str); 4] = [
            (DType::U4, &[70, 3, 16], &[70, 3, 1], "linear"),
            (DType::I4, &[70, 3, 16], &[1, 3, 1], "linear"),
            (DType::I8, &[70, 48], &[], "linear"),
            (DType::U8, &[70, 12, 4], &[70, 12, 1], "matmul"),
        ];
        for (narrow, shape, grid, expected) in cases {
            let mut model = Model::new();
            let a = model.random(false, DType::F32, &[2, 5, 48]);
            let b = model.centered(true, [narrow, DType::F32], shape, grid);
            let b = model.scaled(b, true, grid);
            let b = model.graph.reshape(b, &[70.into(), 48.into()]).unwrap();
            let b = model.graph.transpose(b, &[1, 0]).unwrap();
            let product = model.graph.matmul(a, b).unwrap();
            assert_eq!(model.check(product).split(' ').next(), Some(expected));
        }
    }

    #[test]
    fn dequantized_sides_are_multiplied_as_bytes_unless_a_scale_varies_along_the_depth() {
        for (wide, scale, expected) in
            [(DType::I32, [70, 1], "int8_matmul"), (DType::F32, [1, 1], "int8_matmul"), (DType::F32, [1, 19], "matmul")]
        {
            let mut model = Model::new();
            let a = model.centered(true, [DType::U8, wide], &[], &[]);
            let bytes = model.random(false, DType::U8, &[2, 7, 19]);
            let bytes = model.graph.cast(bytes, wide).unwrap();
            let a = model.graph.binary(Binary::Sub, bytes, a).unwrap();
            let a = model.scaled(a, true, &[]);
            let b = model.centered(true, [DType::I8, wide], &[70, 19], &[70, 1]);
            let b = model.scaled(b, true, &scale);
            let b = model.graph.transpose(b, &[1, 0]).unwrap();
            let product = model.graph.matmul(a, b).unwrap();
            assert_eq!(model.check(product), expected);
        }
    }
}
