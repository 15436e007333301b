//! Matmuls and attention at the shapes of common models, as shares of the core's peak.
//!
//! `cargo bench -p frit-simd --bench gemm -- [FILTER] [THREADS]`. Packed weights rotate through more memory
//! than a last-level cache holds, as a model's do.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use frit_simd::Epilogue;
use frit_simd::attention::{Attention, AttentionSpec};
use frit_simd::gemm::{Gemm, Rhs};
use frit_simd::gemm::{Int8Spec, PackedInt8};
use frit_simd::microkernel::{MicroKernel, Operands, Storage};
use frit_simd::prepack::{MatrixSource, PackedMatrix};
use frit_simd::{Buffer, Isa, Kernel, Launch, Layout, Simd, ThreadPool, dispatch};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Packed,
    PackedBf16,
    Operands,
    RightTransposed,
    LeftTransposed,
}

/// A name, the form of the operands, rows, depth and columns, and the megabytes of weights to rotate through.
const PRODUCTS: &[(&str, Form, [usize; 3], usize)] = &[
    ("bert", Form::Packed, [128, 768, 768], 96),
    ("bert", Form::Packed, [128, 768, 3072], 96),
    ("bert", Form::Packed, [128, 3072, 768], 96),
    ("vit", Form::Packed, [197, 768, 2304], 96),
    ("vit", Form::Packed, [197, 3072, 768], 96),
    ("minilm", Form::Packed, [9, 384, 1536], 42),
    ("minilm", Form::Packed, [32, 1536, 384], 42),
    ("minilm", Form::Packed, [488, 384, 384], 42),
    ("whisper", Form::Packed, [1500, 1536, 384], 28),
    ("sam3", Form::Packed, [1296, 1024, 1024], 16),
    ("sam3", Form::Packed, [576, 4096, 1024], 16),
    ("pointwise", Form::Packed, [12_544, 16, 64], 0),
    ("pointwise", Form::Packed, [576, 16, 64], 0),
    ("pointwise", Form::Packed, [576, 64, 64], 0),
    ("pointwise", Form::Packed, [3136, 64, 256], 0),
    ("pointwise", Form::Packed, [784, 128, 512], 0),
    ("chain", Form::Packed, [16, 128, 128], 4),
    ("chain", Form::Operands, [16, 128, 128], 4),
    ("gcn", Form::Packed, [100_000, 128, 128], 0),
    ("gcn", Form::Packed, [100_000, 128, 40], 0),
    ("decode", Form::Packed, [1, 576, 3072], 192),
    ("decode", Form::PackedBf16, [1, 576, 3072], 384),
    ("decode", Form::PackedBf16, [4, 576, 3072], 384),
    ("decode", Form::PackedBf16, [128, 576, 3072], 192),
    ("inputs", Form::Operands, [1, 4096, 4096], 128),
    ("inputs", Form::RightTransposed, [1, 4096, 4096], 128),
    ("inputs", Form::Operands, [1024, 1024, 1024], 0),
    ("inputs", Form::RightTransposed, [1024, 1024, 1024], 0),
    ("inputs", Form::LeftTransposed, [1024, 1024, 1024], 0),
];

/// Rows, depth and columns of products of bytes.
const INT8_SHAPES: &[[usize; 3]] = &[[128, 384, 384], [128, 384, 1536], [128, 1536, 384], [9, 384, 1536]];

/// A name; heads, queries, keys and depth; and whether there is a bias for each query and key.
const ATTENTIONS: &[(&str, [usize; 4], bool)] = &[
    ("attention bert", [12, 128, 128, 64], true),
    ("attention minilm", [12, 128, 128, 32], true),
    ("attention minilm", [12, 9, 9, 32], true),
    ("attention vit", [12, 197, 197, 64], false),
    ("attention whisper", [6, 1500, 1500, 64], false),
    ("attention sam3", [16, 576, 576, 64], false),
    ("attention decode", [3, 3, 2048, 64], true),
];

fn main() {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let filter = arguments.next().unwrap_or_default();
    let threads = arguments.next().map_or(1, |threads| threads.parse().expect("a number of threads"));
    let isa = Isa::from_env().expect("an instruction set");
    let peak = dispatch!(isa, |s| peak(s)) * threads as f64;
    println!("{isa}, {threads} threads, peak {:.0} GFLOP/s", peak / 1e9);
    let report = |name: String, flops: usize, bytes: usize, seconds: f64, method: String| {
        let (share, rate) = (100.0 * flops as f64 / seconds / peak, bytes as f64 / seconds / 1e9);
        println!("{name:46} {:9.1} µs {share:5.1}% {rate:5.1} GB/s  {method}", seconds * 1e6);
    };

    for &(name, form, [rows, depth, columns], megabytes) in PRODUCTS.iter().filter(|case| case.0.contains(&filter)) {
        let matrix = |shape: [usize; 2], transposed: bool| match transposed {
            true => Layout { shape: shape.to_vec(), strides: vec![1, shape[0] as isize] },
            false => Layout::dense(&shape),
        };
        let left_layout = matrix([rows, depth], form == Form::LeftTransposed);
        let layout = &matrix([depth, columns], form == Form::RightTransposed);
        let is_packed = matches!(form, Form::Packed | Form::PackedBf16);
        let copies = ((megabytes << 20) / (depth * columns * 4)).max(1);
        let (left, out) = (filled(rows * depth, false), filled(rows * columns, false));
        let right = filled(depth * columns * if is_packed { 1 } else { copies }, form == Form::PackedBf16);
        let mut bytes = depth * columns * 4;
        let mut runs = Vec::new();
        for copy in 0..copies {
            let (side, operands) = if is_packed {
                let source =
                    MatrixSource { bytes: right.as_slice(), storage: Storage::F32, offset: 0, layout, batch_axes: 0 };
                let matrix =
                    Arc::new(PackedMatrix::compact(isa, &source, ThreadPool::shared(threads)).expect("memory"));
                bytes = matrix.bytes();
                (Rhs::Packed(matrix, vec![]), vec![left.as_ptr(), out.as_ptr()])
            } else {
                let operands = vec![left.as_ptr(), right.as_ptr().wrapping_add(copy * bytes), out.as_ptr()];
                (Rhs::Operand(layout.clone()), operands)
            };
            let out = Layout::dense(&[rows, columns]);
            runs.push((Gemm::new(isa, &left_layout, side, &out, Epilogue::none(isa), threads), operands));
        }
        let name = format!("{name} {form:?} {rows}x{depth}x{columns}");
        report(name, 2 * rows * depth * columns, bytes, time(&runs, threads), runs[0].0.describe());
    }

    let integer_kernels =
        MicroKernel::all(isa).filter(|kernel| kernel.operands == Operands::Int8 && "int8".contains(&filter));
    for (kernel, &[rows, depth, columns]) in
        integer_kernels.flat_map(|kernel| std::iter::repeat(kernel).zip(INT8_SHAPES))
    {
        let layout = Layout::dense(&[rows, columns]);
        // As after a ReLU: half are zero, and few are large.
        let values = Vec::from_iter(
            (0..rows * depth).map(|at| if at % 997 == 0 { 255 } else { (at * 37 % 101).saturating_sub(50) as u8 }),
        );
        let out = filled(rows * columns, false);
        let (zeros, scales) = (Buffer::zeroed(4 * columns).expect("memory"), filled(columns, false));
        let (right, pool) = (Layout::dense(&[depth, columns]), ThreadPool::shared(threads));
        let weights: Vec<_> = (0..depth * columns).map(|at| (at * 37) as u8).collect();
        let per_column = &Layout { strides: vec![0, 1], ..layout.clone() };
        let run = |_| {
            let matrix = PackedInt8::new(isa, &weights, 0, &right, true, pool).expect("memory");
            let (a, b) = (Layout::dense(&[rows, depth]), Rhs::PackedInt8(Arc::new(matrix), vec![]));
            let a_zero = &Layout { strides: vec![0, 0], ..layout.clone() };
            let spec = Int8Spec {
                im2col: None,
                is_symmetric: false,
                kernel,
                signed: [false, true],
                a_zero,
                b_zero: per_column,
                scale: Some(per_column),
            };
            let operands =
                [values.as_ptr().cast_mut(), zeros.as_ptr(), zeros.as_ptr(), scales.as_ptr(), out.as_ptr()].to_vec();
            (Gemm::int8(isa, &a, b, &layout, &spec, Epilogue::none(isa), threads), operands)
        };
        let runs: Vec<_> = (0..16).map(run).collect();
        let name = format!("int8 {rows}x{depth}x{columns}");
        report(name, 2 * rows * depth * columns, depth * columns, time(&runs, threads), runs[0].0.describe());
    }

    for &(name, [heads, queries, keys, depth], has_bias) in ATTENTIONS.iter().filter(|case| case.0.contains(&filter)) {
        // Heads are slices of a merged projection.
        let view = |rows: usize, parts: usize| Layout {
            shape: vec![heads, rows, depth],
            strides: vec![depth as isize, (parts * heads * depth) as isize, 1],
        };
        let bias_layout = Layout { shape: vec![heads, queries, keys], strides: vec![0, keys as isize, 1] };
        let (query, key, out, bias) =
            (&view(queries, 3), &view(keys, 3), &view(queries, 1), has_bias.then_some(&bias_layout));
        let settings = frit_ir::Attention { has_bias, ..frit_ir::Attention::new(0.125) };
        let inputs = settings.operands([query, key, key].into_iter().chain(bias)).unwrap();
        let spec = AttentionSpec { settings, inputs, storages: [Storage::F32; 4], out, allows_bf16: false };
        let merged = filled(queries.max(keys) * 3 * heads * depth, false);
        let (bias, out) = (filled(queries * keys, false), filled(queries * heads * depth, false));
        let parts = (0..3).map(|part| merged.as_ptr().wrapping_add(part * heads * depth * 4));
        let operands = parts.chain(has_bias.then(|| bias.as_ptr())).chain([out.as_ptr()]).collect();
        let runs = [(Attention::new(isa, &spec, threads), operands)];
        let (flops, bytes) = (4 * heads * queries * keys * depth, 8 * heads * keys * depth);
        report(
            format!("{name} {heads}x{queries}x{keys}x{depth}"),
            flops,
            bytes,
            time(&runs, threads),
            runs[0].0.describe(),
        );
    }
}

fn filled(count: usize, fits_bf16: bool) -> Buffer {
    let mut buffer = Buffer::zeroed(count * 4).expect("memory");
    let scale = if fits_bf16 { 1.0 / 64.0 } else { 0.013 };
    for (index, value) in buffer.as_mut_slice::<f32>().iter_mut().enumerate() {
        *value = ((index * 37 % 127) as f32 - 63.0) * scale;
    }
    buffer
}

/// The seconds of one kernel: nearly the least of many runs, since noise only ever adds time.
fn time(runs: &[(impl Kernel, Vec<*mut u8>)], threads: usize) -> f64 {
    // SAFETY: the operands were allocated for the layouts that each kernel was built with.
    let launches = runs.iter().map(|(kernel, operands)| unsafe { Launch::new(kernel, operands, threads) });
    let mut launches: Vec<_> = launches.collect::<Result<_, _>>().expect("memory");
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 4 || start.elapsed() < Duration::from_millis(250) {
        for launch in &mut launches {
            let before = Instant::now();
            launch.run().expect("no fault");
            times.push(before.elapsed());
        }
    }
    times.sort();
    times[times.len() / 20].as_secs_f64()
}

/// The floating-point operations per second of one core that does nothing but multiply and add.
#[inline(always)]
fn peak<S: Simd>(s: S) -> f64 {
    const STEPS: usize = 200_000;
    let mut best = f64::INFINITY;
    for _ in 0..50 {
        let (start, factor, mut sums) = (Instant::now(), s.splat(black_box(0.5)), [s.zero(); 12]);
        for sum in &mut sums {
            *sum = s.splat(black_box(1.0));
        }
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = s.mul_add(factor, factor, *sum);
            }
        }
        for sum in sums {
            black_box(s.sum_lanes(sum));
        }
        best = best.min(start.elapsed().as_secs_f64());
    }
    (STEPS * 12 * 2 * S::LANES) as f64 / best
}
