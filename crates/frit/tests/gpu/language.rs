use frit_gpu::Faults;
use frit_gpu::lang::Builder;
use frit_ir::DType;

use crate::harness::GPUS;

#[test]
fn a_checked_kernel_stays_inside_its_buffers_and_says_so() {
    let k = Builder::checked(8);
    let (x, step) = (k.buffer(DType::U32, 1), k.parameter(DType::U32));
    x.set(k.thread(), x.get(k.thread()) + step);
    let kernel = k.finish().unwrap();
    for gpu in &*GPUS {
        let (whole, faults) = (gpu.allocate(32).unwrap(), Faults::new(gpu).unwrap());
        let part = whole.slice(0, 28).unwrap();
        let commands = [gpu.function(&kernel).unwrap().command(1, &[part], &[5], (&faults, 3)).unwrap()];
        // SAFETY: the kernel checks every access.
        unsafe { gpu.driver().launch(&commands) }.unwrap();
        let (tag, error) = faults.take().unwrap().unwrap();
        assert_eq!((tag, &*error.to_string()), (3, "index 7 is out of range for an axis of length 7"));
        let mut words = [0u32; 8];
        whole.read(0, bytemuck::cast_slice_mut(&mut words)).unwrap();
        assert_eq!((words, faults.take().unwrap()), ([5, 5, 5, 5, 5, 5, 5, 0], None));
    }
}

#[test]
fn mistakes_in_a_kernel_are_errors() {
    let (k, mut escaped) = (Builder::checked(8), None);
    k.when(k.thread().lt(4), || escaped = Some(k.thread() + 1));
    k.buffer(DType::U32, 1).set(0, escaped.unwrap());
    assert!(k.finish().unwrap_err().to_string().contains("outside the block that made it"));

    let k = Builder::checked(8);
    k.buffer(DType::F32, 1).set(0, k.constant(1f32) + k.thread());
    assert!(k.finish().unwrap_err().to_string().contains("not f32 and u32"));
}
