//! Reads any bytes as each kind of tensor file.

#![no_main]

use frit_formats::file::InMemory;
use frit_formats::matrix_market::Matrix;
use frit_formats::onnx::{ValueType, read_value, write_value};
use frit_formats::tensors;
use frit_ir::{DType, Limits};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|file: &[u8]| {
    let (storage, limits) = (InMemory::share(file.to_vec()), Limits { memory: Some(1 << 24), ..Limits::default() });
    for (_, tensor) in tensors::from_memory(storage.clone(), &limits).unwrap_or_default() {
        assert_eq!(tensor.scalars().len(), tensor.shape().iter().product::<usize>());
    }
    if let Ok(matrix) = Matrix::parse(file) {
        assert_eq!(matrix.edge_list().unwrap().count(), 2 * matrix.values(DType::F64).unwrap().count());
        if let Ok(dense) = matrix.to_dense(DType::F32, &limits) {
            assert_eq!(dense.shape(), matrix.shape());
        }
    }
    let tensor = ValueType::Tensor { dtype: DType::F32, shape: None };
    for declared in [ValueType::Sequence(tensor.clone().into()), ValueType::Optional(tensor.clone().into()), tensor] {
        if let Ok((name, value)) = read_value(storage.clone(), &declared) {
            assert_eq!(read_value(InMemory::share(write_value(&name, &value)), &declared).unwrap(), (name, value));
        }
    }
});
