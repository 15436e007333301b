use frit::{Device, ErrorKind, Profile};
use frit_compiler::Precision;
use frit_ir::{Binary, DType, Op, Unary};

use crate::harness::{Case, GPUS, assert_ran, backend, load};

/// Three layers on any number of rows.
fn layers(rows: usize) -> Case {
    let mut case = Case::new();
    let mut x = case.open(DType::F32, &[rows, 24], &[0]);
    for _ in 0..3 {
        let w = case.weight(&[24, 24]);
        let product = case.graph.matmul(x, w).unwrap();
        let sum = case.graph.binary(Binary::Add, product, x).unwrap();
        x = case.graph.softmax(sum, 1).unwrap();
    }
    case.output(x);
    case
}

#[test]
fn new_sizes_compile_nothing_and_take_bounded_memory() {
    let mut case = layers(1);
    for gpu in &*GPUS {
        // A device of its own has statistics that no other test moves.
        let driver: Box<dyn frit_gpu::Driver> = match gpu.capabilities().language {
            frit_gpu::Language::Cuda => Box::new(frit_cuda::Cuda::open(0).unwrap()),
            frit_gpu::Language::Wgsl => Box::new(frit_wgpu::Wgpu::open(0).unwrap()),
        };
        let gpu = frit_gpu::Gpu::new(driver, frit_gpu::cache::CacheOptions { disk: None, ..Default::default() });
        let mut runner = load(&backend(&gpu, Precision::F32), &case.graph);
        let loaded = gpu.cache_statistics();
        for rows in (0..40).flat_map(|rows| [rows; 2]).chain([3, 39]) {
            case.inputs[0] = case.random(DType::F32, &[rows, 24]);
            let found = case.run(&mut *runner).unwrap();
            let expected = frit_ir::eval::evaluate(&case.graph, &case.inputs, &Default::default()).unwrap();
            assert!(found[0].scalars().zip(expected[0].scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5));
        }
        assert!(loaded.misses > 0 && gpu.cache_statistics() == loaded);
        assert!(runner.memory() < 8 * 39 * 24 * 4, "{}", runner.memory());
    }
}

#[test]
fn an_arena_comes_in_pieces_where_allocations_are_capped() {
    layers(30).check_as(|device| device.allocation_bytes = 4096);
}

#[test]
fn a_tensor_that_a_kernel_cannot_address_is_a_listed_fallback() {
    let mut case = layers(30);
    case.may_fall_back = true;
    assert_ran(&case.check_as(|device| device.range_bytes = 2048), "larger than a kernel can address");
}

#[test]
fn sizes_that_depend_on_data_end_a_segment() {
    let mut case = Case::new();
    let x = case.input(&[41]);
    let y = case.graph.unary(Unary::Tanh, x).unwrap();
    let mask = case.graph.map(&[y], |e, args| e.lt(args[0], 0.2)).unwrap();
    let positions = case.graph.apply(Op::NonZero(case.graph.fresh_count()), &[mask]).unwrap();
    case.add(Op::Gather(0), &[y, positions]);
    case.check();
}

#[test]
fn tensors_stay_on_the_device_and_a_recording_sees_new_data() {
    let mut case = layers(5);
    let model = frit::__private::model_from_ir(std::mem::take(&mut case.graph)).unwrap();
    let mut on_cpu = model.compile(Device::Cpu, Profile::default()).unwrap().session();
    let (gpus, _turn) = crate::kernels::gpus();
    for gpu in gpus {
        let mut session = model.compile(gpu.device(), Profile::default()).unwrap().session();
        let (mut x, mut outputs) = (gpu.zeros(DType::F32, &[5, 24]).unwrap(), Vec::new());
        for rows in [5, 5, 5, 2, 9, 5] {
            let values = frit::__private::from_ir(case.random(DType::F32, &[rows, 24]));
            x.write(values.view()).unwrap();
            session.run_on_device([("x1", &x)], &mut outputs).unwrap();
            let (found, expected) = (outputs[0].download().unwrap(), on_cpu.run([("x1", &values)]).unwrap());
            let [a, b] = [&found, &expected["y0"]].map(|tensor| tensor.values::<f32>().unwrap());
            assert!(found.shape() == [rows, 24] && a.iter().zip(&*b).all(|(a, b)| (a - b).abs() < 1e-5));
        }
        assert_eq!(session.run_on_device([("x2", &x)], &mut outputs).unwrap_err().kind(), ErrorKind::Input);
        assert_eq!(gpu.zeros(DType::F32, &[1 << 20, 1 << 20]).unwrap_err().kind(), ErrorKind::Memory);
    }
}

#[test]
fn a_missing_device_is_an_error_that_says_what_to_do() {
    let model = frit::__private::model_from_ir(layers(1).graph).unwrap();
    for device in [Device::Cuda(99), Device::Wgpu(99)] {
        let error = model.compile(device, Profile::default()).unwrap_err();
        let advises = ["install", "frit devices", "nvidia-smi"].iter().any(|advice| error.to_string().contains(advice));
        assert!(error.kind() == ErrorKind::Device && advises, "{error}");
    }
}

#[test]
fn the_default_memory_limit_is_the_devices_memory() {
    let model = frit::__private::model_from_ir(layers(1).graph).unwrap();
    let limit = |device| model.compile(device, Profile::default()).unwrap().profile().memory_limit;
    let (gpus, _turn) = crate::kernels::gpus();
    for (gpu, opened) in gpus.iter().zip(&*GPUS) {
        assert_eq!(limit(gpu.device()), opened.info().memory_bytes.or(limit(Device::Cpu)));
    }
}

#[test]
fn a_large_copy_comes_back_whole() {
    let bytes: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat(70_001);
    for gpu in &*GPUS {
        let mut fetched = vec![0; bytes.len()];
        gpu.upload(&bytes).unwrap().read(0, &mut fetched).unwrap();
        assert!(fetched == bytes);
    }
}

#[test]
fn foreign_cuda_memory_is_read_where_it_is_or_copied_if_misaligned() {
    use frit::gpu::cuda;
    let (gpus, _turn) = crate::kernels::gpus();
    let Some(gpu) = gpus.into_iter().find(|gpu| gpu.device() == Device::Cuda(0)) else {
        return crate::skip("there is no CUDA device");
    };
    let mut case = layers(5);
    let model = frit::__private::model_from_ir(std::mem::take(&mut case.graph)).unwrap();
    let (mut session, mut outputs) = (model.compile(gpu.device(), Profile::default()).unwrap().session(), Vec::new());
    let mut owner = gpu.zeros(DType::F32, &[125]).unwrap();
    for start in [0, 0, 0, 4, 1] {
        let values = frit::__private::from_ir(case.random(DType::F32, &[125]));
        owner.write(values.view()).unwrap();
        let address = cuda::address(&owner).unwrap() + 4 * start as u64;
        // SAFETY: the owner outlives the run, and holds the elements.
        let x = unsafe { cuda::borrow(&gpu, address, DType::F32, &[5, 24]) }.unwrap();
        assert_eq!(cuda::address(&x).unwrap() == address, start != 1);
        session.run_on_device([("x1", &x)], &mut outputs).unwrap();
        let copy = frit::Tensor::new(&[5, 24], values.values::<f32>().unwrap()[start..][..120].to_vec()).unwrap();
        assert_eq!(outputs[0].download().unwrap(), session.run([("x1", copy)]).unwrap()["y0"]);
    }
}
