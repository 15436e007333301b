//! Describes tensors to Hopper's copy engine (TMA).

use std::ptr;

use cudarc::driver::sys;
use frit_gpu::lang::{LINE_BYTES, TensorMap, Tiling};
use frit_ir::Result;

use crate::context::check;

/// The descriptor of `map` in a buffer at `address`, for a launch with these parameters. A context must be current.
pub fn encode(map: &TensorMap, address: u64, parameters: &[u32]) -> Result<sys::CUtensorMap> {
    let (layout, size) = (map.layout(parameters), map.element_bytes as u64);
    let lengths: Vec<_> = layout.axes.iter().map(|[length, _]| *length).collect();
    let strides: Vec<_> = layout.axes[1..].iter().map(|[_, stride]| stride * size).collect();
    let dtype = match size {
        1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    let (interleave, swizzle, promotion, fill) = (
        sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
        sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    );
    let start = ptr::without_provenance_mut((address + layout.offset * size) as usize);
    let (rank, line, mut steps) =
        (lengths.len() as u32, (LINE_BYTES / map.element_bytes) as u32, vec![1; lengths.len()]);
    let mut descriptor = sys::CUtensorMap { opaque: [0; 16] };
    let status = match &map.tiling {
        Tiling::Box(outer) => {
            let mut sizes = vec![line; lengths.len()];
            sizes[1..].iter_mut().zip(outer).for_each(|(size, &length)| *size = length as u32);
            // SAFETY: there is a length, a size and a step for each axis, and a stride for each but the first.
            unsafe {
                sys::cuTensorMapEncodeTiled(
                    &mut descriptor,
                    dtype,
                    rank,
                    start,
                    lengths.as_ptr(),
                    strides.as_ptr(),
                    sizes.as_ptr(),
                    steps.as_ptr(),
                    interleave,
                    swizzle,
                    promotion,
                    fill,
                )
            }
        }
        Tiling::Im2col { pixels, sweeps } => {
            let (mut lower, mut upper) = (vec![0; lengths.len()], vec![0; lengths.len()]);
            for (axis, sweep) in sweeps.iter().enumerate() {
                (lower[axis], upper[axis], steps[axis + 1]) = (sweep.lower, sweep.upper, sweep.stride);
            }
            // SAFETY: there is a length, a step and both corners for each axis, and a stride for each but the first.
            unsafe {
                sys::cuTensorMapEncodeIm2col(
                    &mut descriptor,
                    dtype,
                    rank,
                    start,
                    lengths.as_ptr(),
                    strides.as_ptr(),
                    lower.as_ptr(),
                    upper.as_ptr(),
                    line,
                    *pixels as u32,
                    steps.as_ptr(),
                    interleave,
                    swizzle,
                    promotion,
                    fill,
                )
            }
        }
    };
    check(status, "describe a tensor").map(|()| descriptor)
}
