//! Users' own kernels, through the public API alone.

use std::num::NonZeroUsize;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use frit::gpu::{DeviceTensor, Gpu, Language};
use frit::kernel::Builder;
use frit::{DType, Device, Dim, ErrorKind, Graph, Kernel, Model, Precision, Profile, Result, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::{NVRTC, unless_missing};

/// The process shares each GPU's faults and its cache, so the tests that use them take turns.
pub fn gpus() -> (Vec<Gpu>, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    static OPEN: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
        let open = |(name, device)| unless_missing(name, Gpu::open(device));
        [("cuda", Device::Cuda(0)), ("wgpu", Device::Wgpu(0))].into_iter().filter_map(open).collect()
    });
    if OPEN.is_empty() {
        crate::skip("there is no GPU");
    }
    (OPEN.clone(), TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = SmallRng::seed_from_u64(seed);
    Tensor::new(shape, (0..shape.iter().product()).map(|_| rng.random_range(-2f32..2.0)).collect()).unwrap()
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(DType::F32).unwrap().values().unwrap().into_owned()
}

fn upload<T: frit::Element>(gpu: &Gpu, values: &[T]) -> DeviceTensor {
    gpu.upload(Tensor::new(&[values.len()], values.to_vec()).unwrap().view()).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (position, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!((a - b).abs() <= tolerance * b.abs().max(1.0), "element {position} is {a}, not {b}");
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

/// The result of a graph that only applies `kernel`.
fn apply(kernel: &Kernel, inputs: &[&Tensor], device: Device) -> Result<Tensor> {
    let (mut g, names) = (Graph::new(), ["a", "b", "c"]);
    let shape = |tensor: &Tensor| tensor.shape().iter().map(|&length| Dim::from(length)).collect::<Vec<_>>();
    let values = inputs.iter().zip(names).map(|(tensor, name)| g.input(name, tensor.dtype(), shape(tensor)));
    let values = values.collect::<Result<Vec<_>>>()?;
    g.kernel(kernel, &values).and_then(|outputs| g.output("y", outputs[0]))?;
    let inputs: Vec<_> = names.into_iter().zip(inputs.iter().copied()).collect();
    Ok(g.compile(device, Profile::default())?.session().run(inputs)?["y"].clone())
}

fn silu_mul() -> Kernel {
    Kernel::map("silu_mul", |[a, b]| a * a.sigmoid() * b)
}

fn row_sums() -> Kernel {
    let body = |k: &Builder| {
        let x = k.input(DType::F32, ["rows".into(), "columns".into()]);
        let (sums, parts) = (k.output(DType::F32, ["rows".into()]), k.shared(DType::F32, 32));
        let (row, thread, columns) = (k.group(), k.thread(), k.size("columns"));
        k.repeat(thread, columns, 32, |column| parts.set(thread, parts.get(thread) + x.get(row * columns + column)));
        k.repeat(0, 5, 1, |round| {
            k.barrier();
            let half = 16 >> round;
            k.when(thread.lt(half), || parts.set(thread, parts.get(thread) + parts.get(thread + half)));
        });
        k.when(thread.eq(0), || sums.set(row, parts.get(0)));
    };
    Kernel::new("row_sums", 32, "rows", body).unwrap()
}

/// How often each number below 5 occurs.
fn histogram() -> Kernel {
    let body = |k: &Builder| {
        let (x, counts) = (k.input(DType::U8, ["n".into()]), k.output(DType::U32, [5.into()]));
        let at = k.group() * 64 + k.thread();
        k.when(at.lt(k.size("n")), || _ = counts.atomic_add(x.get(at).cast(DType::U32), 1));
    };
    Kernel::new("histogram", 64, Dim::from("n").div_ceil(64), body).unwrap()
}

#[test]
fn shared_memory_in_a_loop_is_zeroed_after_its_last_reader() {
    let body = |k: &Builder| {
        let (x, y) = (k.input(DType::F32, [192.into()]), k.output(DType::F32, [192.into()]));
        k.repeat(0, 192, 64, |start| {
            let (tile, thread) = (k.shared(DType::F32, 64), k.thread());
            tile.set(thread, x.get(start + thread));
            k.barrier();
            y.set(start + thread, tile.get((thread + 32) % 64));
        });
    };
    let (kernel, (gpus, _turn)) = (Kernel::new("swap_halves", 64, 1, body).unwrap(), gpus());
    let x = Tensor::new(&[192], (0..192u8).map(f32::from).collect()).unwrap();
    let expected: Vec<_> = (0..192u8).map(|at| f32::from(at ^ 32)).collect();
    for gpu in gpus {
        assert_eq!(floats(&apply(&kernel, &[&x], gpu.device()).unwrap()), expected);
    }
}

#[test]
fn an_elementwise_launch_is_right_at_awkward_sizes_and_in_place() {
    let (kernel, (gpus, _turn)) = (silu_mul(), gpus());
    for (gpu, count) in gpus.iter().flat_map(|gpu| [0, 1, 2, 7, 1024, 1028, 1031].map(|count| (gpu, count))) {
        let [a, b] = [1, 2].map(|seed| floats(&random(seed, &[count])));
        let expected: Vec<_> = a.iter().zip(&b).map(|(a, b)| a / (1.0 + (-a).exp()) * b).collect();
        let (a, b, out) = (upload(gpu, &a), upload(gpu, &b), gpu.zeros(DType::F32, &[count]).unwrap());
        for output in [&out, &b] {
            gpu.launch(&kernel, [&a, &b], output).unwrap();
            assert_close(&floats(&output.download().unwrap()), &expected, 1e-5);
        }
    }
}

#[test]
fn a_launch_broadcasts_and_takes_types_as_a_graph_does() {
    let (gpus, _turn) = gpus();
    let check = |kernel: &Kernel, a: Tensor, b: Tensor, tolerance| {
        let expected = apply(kernel, &[&a, &b], Device::Reference).unwrap();
        assert_close(&floats(&apply(kernel, &[&a, &b], Device::Cpu).unwrap()), &floats(&expected), tolerance);
        for gpu in &gpus {
            let [a, b] = [&a, &b].map(|tensor| gpu.upload(tensor.view()).unwrap());
            let out = gpu.zeros(expected.dtype(), expected.shape()).unwrap();
            gpu.launch(kernel, [&a, &b], &out).unwrap();
            assert_close(&floats(&out.download().unwrap()), &floats(&expected), tolerance);
        }
    };
    let blend = Kernel::map("blend", |[a, b]| a.gt(b).select(3 * a - b, (1 - b).abs()).clamp(-90, 100));
    for shape in [&[][..], &[4], &[5, 1], &[3, 1, 4], &[3, 5, 1], &[1, 3, 5, 4], &[2, 1, 5, 1]] {
        check(&blend, random(1, &[2, 3, 5, 4]), random(2, shape), 1e-6);
    }
    check(&blend, random(1, &[1, 6]), random(2, &[6]), 1e-6);
    check(&blend, random(1, &[0, 6]), random(2, &[6]), 0.0);
    for (dtype, count, tolerance) in [(DType::F16, 24, 4e-3), (DType::BF16, 7, 4e-2), (DType::I8, 48, 0.0)] {
        let [a, b] = [1, 2].map(|seed| random(seed, &[count]).cast(dtype).unwrap());
        check(&blend, a, b, tolerance);
    }
    check(&Kernel::map("is_odd", |[a, _]| (a.bitcast(DType::U32) & 1).ne(0)), random(1, &[13]), random(2, &[13]), 0.0);
}

#[test]
fn an_elementwise_kernel_fuses_with_its_neighbors() {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, ["rows".into(), 16.into()]).unwrap();
    let [w, bias] = [random(1, &[16, 16]), random(2, &[16])].map(|tensor| g.constant(tensor).unwrap());
    let gated = g.matmul(x, w).and_then(|product| g.kernel(&silu_mul(), &[product, bias])).unwrap()[0];
    g.tanh(gated).and_then(|y| g.output("y", y)).unwrap();
    let inputs = [("x", random(3, &[5, 16]))];
    let session = |device| g.compile(device, Profile::default()).unwrap().session();
    let expected = floats(&session(Device::Reference).run(&inputs).unwrap()["y"]);
    let (gpus, _turn) = gpus();
    for mut session in gpus.iter().map(Gpu::device).chain([Device::Cpu]).map(session) {
        assert_close(&floats(&session.run(&inputs).unwrap()["y"]), &expected, 1e-5);
        assert_eq!(session.explain(&inputs, 0).unwrap().steps.len(), 1);
    }
}

#[test]
fn a_general_kernel_serves_all_sizes() {
    let (kernel, (gpus, _turn)) = (row_sums(), gpus());
    for (gpu, [rows, columns]) in gpus.iter().flat_map(|gpu| [[0, 4], [1, 1], [3, 33], [7, 101]].map(|s| (gpu, s))) {
        let (x, sums) = (random(1, &[rows, columns]), gpu.zeros(DType::F32, &[rows]).unwrap());
        gpu.launch(&kernel, &gpu.upload(x.view()).unwrap(), &sums).unwrap();
        let expected: Vec<f32> = floats(&x).chunks(columns).map(|row| row.iter().sum()).collect();
        assert_close(&floats(&sums.download().unwrap()), &expected, 1e-5);
    }
}

#[test]
fn a_general_kernel_is_an_operator_between_others() {
    // Its input is a transposed product, its names are the graph's swapped, and its output is part of a larger one.
    let build = |sums: &dyn Fn(&mut Graph, frit::Value) -> Result<frit::Value>| {
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, ["rows".into(), 8.into()])?;
        let w = g.input("w", DType::F32, [8.into(), "columns".into()])?;
        let turned = g.matmul(x, w).and_then(|product| g.transpose(product, &[1, 0]))?;
        let constant = g.constant(random(3, &[2, 9]))?;
        let parts = [sums(&mut g, turned)?, sums(&mut g, constant)?, sums(&mut g, x)?];
        g.concat(&parts, 0).and_then(|y| g.output("y", y)).map(|()| g)
    };
    let ours = build(&|g, x| Ok(g.kernel(&row_sums(), &[x])?[0])).unwrap();
    let plain = build(&|g, x| {
        let ones = g.fill(1f32, [g.length(x, 1)?, 1.into()])?;
        g.matmul(x, ones).and_then(|sums| g.reshape(sums, [g.length(x, 0)?]))
    });
    let inputs = [("x", random(1, &[37, 8])), ("w", random(2, &[8, 5]))];
    let run = |g: &Graph, device, precision| {
        let mut profile = Profile::default();
        profile.precision = precision;
        Ok::<_, frit::Error>(floats(&g.compile(device, profile)?.session().run(&inputs)?["y"]))
    };
    let expected = run(&plain.unwrap(), Device::Reference, Precision::F32).unwrap();
    let (gpus, _turn) = gpus();
    for gpu in gpus {
        assert_close(&run(&ours, gpu.device(), Precision::F32).unwrap(), &expected, 1e-4);
        assert_close(&run(&ours, gpu.device(), Precision::F16).unwrap(), &expected, 5e-2);
    }
    assert_fails(run(&ours, Device::Cpu, Precision::F32), "\"row_sums\" is not elementwise, so it needs a GPU");
}

#[test]
fn outputs_start_as_zeros_in_a_graph_and_as_they_are_in_a_launch() {
    let (kernel, (gpus, _turn)) = (histogram(), gpus());
    let x = Tensor::new(&[131], (0..131).map(|at| (at * at % 5) as u8).collect()).unwrap();
    let mut g = Graph::new();
    g.input("x", DType::U8, ["n".into()])
        .and_then(|x| g.kernel(&kernel, &[x]))
        .and_then(|y| g.output("y", y[0]))
        .unwrap();
    for gpu in gpus {
        let mut session = g.compile(gpu.device(), Profile::default()).unwrap().session();
        for _ in 0..3 {
            assert_eq!(*session.run([("x", &x)]).unwrap()["y"].values::<u32>().unwrap(), [27, 52, 0, 0, 52]);
        }
        assert_fails(session.run([("x", Tensor::new(&[1], vec![5u8]).unwrap())]), "index 5 is out of range");
        let counts = upload(&gpu, &[1u32; 5]);
        gpu.launch(&kernel, &gpu.upload(x.view()).unwrap(), &counts).unwrap();
        assert_eq!(*counts.download().unwrap().values::<u32>().unwrap(), [28, 53, 1, 1, 53]);
    }
}

#[test]
fn a_kernel_takes_the_place_of_an_onnx_operator() {
    let mut model = Model::from_bytes(include_bytes!("../../examples/digits.onnx").to_vec()).unwrap();
    let run = |model: &Model| {
        let mut session = model.compile(Device::Cpu, Profile::default()).unwrap().session();
        floats(&session.run([("pictures", random(1, &[2, 1, 12, 12]))]).unwrap()["probabilities"])
    };
    let probabilities = run(&model);
    model.register_kernel("", "Softmax", |_| Ok(Kernel::map("exp", |[x]| x.exp())));
    let normalized = |row: &[f32]| row.iter().map(|x| x / row.iter().sum::<f32>()).collect::<Vec<_>>();
    let powers = run(&model);
    assert_ne!(powers, probabilities);
    assert_close(&powers.chunks(10).flat_map(normalized).collect::<Vec<_>>(), &probabilities, 1e-5);
}

#[test]
fn the_cache_knows_kernels_by_structure_and_keeps_to_its_capacity() {
    let (gpus, _turn) = gpus();
    for gpu in gpus {
        let (x, start) = (upload(&gpu, &[0f32; 4]), gpu.cache_statistics());
        let add = |name, step: f64| Kernel::map(name, |[x]| x + step);
        let recording = gpu.record(|pass| pass.launch(&add("first", 0.125), &x, &x)).unwrap();
        gpu.launch(&add("twin", 0.125), &x, &x).unwrap();
        let found = gpu.cache_statistics();
        assert_eq!(found.misses + found.disk_hits, start.misses + start.disk_hits + 1);
        assert!(found.memory_hits == start.memory_hits + 1 && found.time_saved > start.time_saved);

        gpu.set_cache_capacity(NonZeroUsize::MIN);
        gpu.launch(&add("other", 0.75), &x, &x).unwrap();
        let small = gpu.cache_statistics();
        assert_eq!((small.capacity, small.entries, small.evictions), (1, 1, found.evictions + found.entries as u64));
        recording.replay().unwrap();
        assert_eq!(floats(&x.download().unwrap()), [1.0; 4]);
        gpu.set_cache_capacity(start.capacity.try_into().unwrap());
    }
}

#[test]
fn a_fault_names_its_kernel_and_leaves_the_gpu_usable() {
    let stray = |name, offsets: [u32; 3]| {
        let body = |k: &Builder| {
            let (x, y) = (k.input(DType::I32, [3.into()]), k.output(DType::I32, [3.into()]));
            let (shared, [read, kept, written]) = (k.shared(DType::I32, 3), offsets.map(|by| k.thread() + by));
            shared.set(kept, x.get(read));
            y.set(written, shared.get(k.thread()) + 10);
        };
        Kernel::new(name, 3, 1, body).unwrap()
    };
    let cases =
        [("read", [1, 0, 0], [12, 13, 10]), ("shared", [0, 1, 0], [10, 0, 0]), ("write", [0, 0, 1], [0, 11, 12])];
    let (gpus, _turn) = gpus();
    for gpu in gpus {
        let x = upload(&gpu, &[1, 2, 3]);
        for (name, offsets, expected) in cases {
            let y = upload(&gpu, &[0; 3]);
            gpu.launch(&stray(name, offsets), &x, &y).unwrap();
            assert_fails(y.download(), &format!("kernel {name:?}: index 3 is out of range for an axis of length 3"));
            // With no barrier, what a thread finds of its neighbor's write is arbitrary.
            let known = if name == "shared" { 1 } else { 3 };
            assert_eq!(y.download().unwrap().values::<i32>().unwrap()[..known], expected[..known]);
        }
        let divide = Kernel::map("divide", |[a]| 6 / (a - 2));
        gpu.record(|pass| pass.launch(&divide, &x, &x)).unwrap().replay().unwrap();
        assert_fails(gpu.synchronize(), "kernel \"divide\": an integer is divided by zero");
        gpu.synchronize().unwrap();
    }
}

#[test]
fn a_loop_ends_even_at_the_last_index() {
    let body = |k: &Builder| {
        let y = k.output(DType::U32, [2.into()]);
        k.repeat(u32::MAX - 20, y.get(0), 8, |_| y.set(1, y.get(1) + 1));
    };
    let (kernel, (gpus, _turn)) = (Kernel::new("count", 1, 1, body).unwrap(), gpus());
    for gpu in gpus {
        let y = upload(&gpu, &[u32::MAX, 0]);
        gpu.launch(&kernel, [], &y).unwrap();
        assert_eq!(y.download().unwrap().values::<u32>().unwrap()[1], 3);
    }
}

#[test]
fn a_recording_keeps_its_tensors_sees_new_data_and_refuses_to_wait() {
    let (add, sums, (gpus, _turn)) = (Kernel::map("add", |[a, b]| a + b), row_sums(), gpus());
    for gpu in gpus {
        let (mut x, total) = (gpu.zeros(DType::F32, &[2, 3]).unwrap(), upload(&gpu, &[0f32; 2]));
        let recording = gpu.record(|pass| {
            let dropped = upload(&gpu, &[0f32; 2]);
            pass.launch(&sums, &x, &dropped)?;
            pass.launch(&add, [&total, &dropped], &total)?;
            assert_fails(total.download(), "a recording cannot read a tensor");
            assert_fails(x.write(random(1, &[2, 3]).view()), "a recording cannot write");
            assert_fails(gpu.synchronize(), "a recording cannot wait");
            assert_fails(gpu.launch(&add, [&total, &total], &total), "a recording cannot launch");
            assert_fails(gpu.record(|_| Ok(())), "a recording cannot start another");
            std::thread::scope(|scope| scope.spawn(|| gpu.synchronize()).join().unwrap())
        });
        let recording = recording.unwrap();
        let bystanders = [(); 4].map(|()| upload(&gpu, &[7f32; 2]));
        for (value, expected) in [(1f32, 3.0), (10.0, 33.0)] {
            x.write(Tensor::new(&[2, 3], vec![value; 6]).unwrap().view()).unwrap();
            recording.replay().unwrap();
            assert_eq!(floats(&total.download().unwrap()), [expected; 2]);
        }
        assert!(bystanders.iter().all(|tensor| floats(&tensor.download().unwrap()) == [7.0; 2]));
        x.write(random(1, &[3, 2]).view()).unwrap();
        assert_fails(recording.replay(), "record again");

        assert_fails(gpu.record(|pass| pass.launch(&add, &total, &total)), "the number of inputs is 1, but must be 2");
        gpu.record(|_| Ok(())).and_then(|empty| empty.replay()).and_then(|()| gpu.synchronize()).unwrap();
    }
}

#[test]
fn tensors_that_do_not_fit_are_refused() {
    let (gpus, _turn) = gpus();
    for gpu in &gpus {
        let zeros = |dtype, shape: &[usize]| gpu.zeros(dtype, shape).unwrap();
        let [matrix, two, three] = [&[2, 3][..], &[2], &[3]].map(|shape| zeros(DType::F32, shape));
        assert_fails(
            gpu.launch(&silu_mul(), [&matrix, &two], &matrix),
            "[2] does not broadcast to the output's [2, 3]",
        );
        assert_fails(gpu.launch(&silu_mul(), [&two, &two], &zeros(DType::F16, &[2])), "the output holds f16");
        assert_fails(gpu.launch(&silu_mul(), [&two, &two], [&two, &two]), "the number of outputs is 2");
        assert_fails(gpu.launch(&row_sums(), &matrix, &three), "output 0: the shape is [3], but must be [rows]");
        assert_fails(gpu.launch(&row_sums(), &zeros(DType::I32, &[2, 3]), &two), "input 0 holds i32");
        let copy = |k: &Builder| k.output(DType::F32, [2.into()]).set(0, k.input(DType::F32, [2.into()]).get(1));
        assert_fails(gpu.launch(&Kernel::new("copy", 1, 1, copy).unwrap(), &two, &two), "output 0 is given twice");
        assert_fails(gpu.launch(&Kernel::new("copy", 4096, 1, copy).unwrap(), &two, &zeros(DType::F32, &[2])), "4096");
        for other in gpus.iter().filter(|other| other.device() != gpu.device()) {
            assert_fails(other.launch(&silu_mul(), [&two, &two], &two), "another device");
        }
    }
    assert_eq!(apply(&row_sums(), &[&random(1, &[3])], Device::Cpu).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn mistakes_in_a_kernel_are_errors_that_name_it() {
    type Body = for<'k> fn(&'k Builder, frit::kernel::Array<'k>, frit::kernel::Array<'k>);
    let build = |body: Body| {
        Kernel::new("k", 8, 1, |k| body(k, k.input(DType::U32, ["n".into()]), k.output(DType::U32, ["n".into()])))
    };
    let mistakes: [(Body, &str); 11] = [
        (|_, x, _| x.set(0, 1), "kernel \"k\": it writes to an input"),
        (|k, _, y| y.set(0, k.constant(1f32)), "it writes f32 to an array of u32"),
        (|k, _, y| y.set(0, k.thread() * 0.5), "0.5 is not a value of type u32"),
        (|_, x, y| y.set(0, x.get(-1)), "-1 is not a value of type u32"),
        (|k, _, y| y.set(0, k.size("m")), "the size m has a name"),
        (|k, _, _| k.repeat(0, 9, 0, |_| ()), "step is zero"),
        (|k, _, _| _ = k.shared(DType::F16, 8), "not 8 of f16"),
        (|k, _, _| k.when(k.thread().lt(4), || k.barrier()), "only some threads"),
        (
            |k, _, y| {
                k.repeat(0, y.get(0), 1, |at| {
                    k.barrier();
                    y.set(0, at);
                })
            },
            "only some threads",
        ),
        (
            |k, _, _| {
                k.repeat(0, 9, 1, |at| {
                    k.barrier();
                    k.break_if(at.eq(k.thread()));
                })
            },
            "only some threads",
        ),
        (
            |k, _, _| {
                let late = k.variable(k.group());
                k.repeat(0, 9, 1, |_| {
                    k.when(late.get().eq(0), || k.barrier());
                    k.when(k.thread().eq(0), || late.set(1));
                });
            },
            "only some threads",
        ),
    ];
    mistakes.into_iter().for_each(|(body, words)| assert_fails(build(body), words));
    build(|k, x, _| k.repeat(x.get(k.group()), k.size("n"), 1, |_| k.barrier())).unwrap();

    let integers = Tensor::new(&[1], vec![1i32]).unwrap();
    assert_fails(apply(&silu_mul(), &[&integers, &integers], Device::Cpu), "\"silu_mul\": sigmoid does not take i32");
}

#[test]
fn kernels_print_themselves_in_every_language() {
    for kernel in [silu_mul(), row_sums(), histogram()] {
        let [cuda, wgsl, msl] = [Language::Cuda, Language::Wgsl, Language::Msl].map(|to| kernel.source(to).unwrap());
        assert!(cuda.contains("__global__") && wgsl.contains("@compute") && msl.contains("metal_stdlib"));
        assert!(NVRTC.as_ref().is_none_or(|nvrtc| !nvrtc.compile(&cuda, 90).unwrap().is_empty()));
    }
}
