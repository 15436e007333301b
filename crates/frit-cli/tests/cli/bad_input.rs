//! Bad input gets status 1 and a message that names its cause.

use std::fs;

use frit_ir::Tensor;

use crate::models::*;
use crate::shell::Shell;

const DEVICES: [&str; 2] = ["cpu", "reference"];

#[track_caller]
fn fails_everywhere(shell: &Shell, arguments: &str, causes: &[&str]) {
    for device in DEVICES {
        shell.frit(&format!("run model.onnx --device {device} {arguments}")).fails(causes);
    }
}

#[test]
fn a_file_that_is_no_model_is_called_what_it_is() {
    let whole = dense();
    let files: [(&[u8], &str); 4] = [
        (&whole.as_ref()[..40], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page"),
        (b"", "empty"),
    ];
    for (contents, cause) in files {
        for command in ["run", "bench", "explain"] {
            Shell::with_model(contents).frit(&format!("{command} model.onnx")).fails(&["model.onnx", cause]);
        }
    }
    Shell::new().frit("run absent.onnx").fails(&["absent.onnx"]);
    Shell::new().frit("run .").fails(&["folder"]);
}

#[test]
fn external_data_must_exist_and_lie_in_the_models_folder() {
    let shell = Shell::new();
    shell.write("outside.bin", one_and_two());
    let outside = shell.path("outside.bin");
    let cases = [
        ("weights.bin", "is missing"),
        ("../outside.bin", "outside the model's folder"),
        (outside.to_str().unwrap(), "outside the model's folder"),
    ];
    for (location, cause) in cases {
        shell.write("inner/model.onnx", external(location));
        shell.frit("run inner/model.onnx").fails(&[location, cause]);
    }
}

#[cfg(unix)]
#[test]
fn the_hub_caches_links_work_but_other_links_out_do_not() {
    use std::os::unix::fs::symlink;
    let shell = Shell::new();
    shell.write("models--a--b/blobs/1", external("weights.bin"));
    shell.write("models--a--b/blobs/2", one_and_two());
    fs::create_dir_all(shell.path("models--a--b/snapshots/c")).unwrap();
    symlink("../../blobs/1", shell.path("models--a--b/snapshots/c/model.onnx")).unwrap();
    symlink("../../blobs/2", shell.path("models--a--b/snapshots/c/weights.bin")).unwrap();
    assert_eq!(shell.frit("run models--a--b/snapshots/c/model.onnx").succeeds().stdout, "y: f32[2] {-1.0, -2.0}\n");

    shell.write("plain/model.onnx", external("weights.bin"));
    symlink("../models--a--b/blobs/2", shell.path("plain/weights.bin")).unwrap();
    shell.frit("run plain/model.onnx").fails(&["weights.bin", "outside the model's folder"]);
}

#[test]
fn every_unsupported_operator_is_listed_at_once() {
    let graph = Graph::of(&["Frobnicate x -> a", "Relu a -> b", "Transmogrify b -> y"]);
    let shell = Shell::with_model(graph.input("x", F32, "1").output("y", F32, "1").model());
    fails_everywhere(&shell, "", &["Frobnicate", "Transmogrify"]);
}

#[test]
fn cycles_and_excesses_are_refused() {
    let cycle = Graph::of(&["Relu y -> a", "Relu a -> y"]).output("y", F32, "1");
    fails_everywhere(&Shell::with_model(cycle.model()), "", &["cycle"]);

    let wide = Graph::of(&["Relu x -> y"]).input("x", F32, &"1 ".repeat(100)).output("y", F32, "1");
    Shell::with_model(wide.model()).frit("bench model.onnx").fails(&["rank 100", "limit of 32"]);

    let leaf = Graph::of(&["Not c -> leaf"]).output("leaf", BOOL, "");
    let nest = |inner: Graph, depth: usize| {
        let choice = node(&format!("If c -> y{depth}")).subgraph("then_branch", &inner).subgraph("else_branch", &leaf);
        Graph::default().node(choice).output(&format!("y{depth}"), BOOL, "")
    };
    let deep = (0..1000).fold(leaf.clone(), nest).input("c", BOOL, "");
    fails_everywhere(&Shell::with_model(deep.model()), "", &["nested", "48"]);
}

#[test]
fn inputs_of_the_wrong_name_type_or_shape_are_named() {
    let shell = Shell::with_model(dense());
    shell.save("good.npy", &[("", &Tensor::new(&[1, 2], vec![0f32; 2]).unwrap())]);
    shell.save("bytes.npy", &[("", &Tensor::new(&[1, 2], vec![0u8; 2]).unwrap())]);
    shell.save("vast.npy", &[("", &Tensor::new(&[1, 2], vec![1e300f64; 2]).unwrap())]);
    shell.save("wide.npy", &[("", &Tensor::new(&[1, 3], vec![0f32; 3]).unwrap())]);
    shell.save("flat.npy", &[("", &Tensor::vector(vec![0f32; 2]))]);
    shell.save("other.npz", &[("z", &Tensor::vector(vec![0f32; 2]))]);
    shell.write("cut.npy", &fs::read(shell.path("good.npy")).unwrap()[..130]);
    let cases: [(&str, &[&str]); 9] = [
        ("", &["missing", "\"x\" (f32[batch, 2])"]),
        ("-i z=good.npy", &["no input \"z\"", "\"x\""]),
        ("--inputs other.npz", &["skipped \"z\"", "missing", "\"x\""]),
        ("-i x=bytes.npy", &["\"x\"", "u8", "f32"]),
        ("-i x=vast.npy", &["\"x\"", "f64", "f32"]),
        ("-i x=wide.npy", &["\"x\"", "[1, 3]", "2]"]),
        ("-i x=flat.npy", &["\"x\"", "[2]"]),
        ("-i x=cut.npy", &["cut.npy", "truncated"]),
        ("-i x=absent.npy", &["absent.npy"]),
    ];
    cases.into_iter().for_each(|(arguments, causes)| fails_everywhere(&shell, arguments, causes));
}

#[test]
fn an_index_out_of_range_is_given_with_its_bound() {
    let graph = Graph::of(&["Gather table ids -> y"]).weight("table", &Tensor::vector(vec![0f32; 50]));
    let shell = Shell::with_model(graph.input("ids", I64, "n").output("y", F32, "n").model());
    shell.save("ids.npy", &[("", &Tensor::vector(vec![3i64, 777]))]);
    fails_everywhere(&shell, "-i ids=ids.npy", &["777", "50"]);
}

#[test]
fn a_text_longer_than_the_position_table_is_refused_with_both_sizes() {
    let graph = Graph::of(&["Shape x -> length", "Slice table zero length -> positions", "Add x positions -> y"]);
    let graph = graph.weight("table", &Tensor::vector(vec![0f32; 512])).weight("zero", &Tensor::vector(vec![0i64]));
    let shell = Shell::with_model(graph.input("x", F32, "tokens").output("y", F32, "tokens").model());
    shell.save("x.npy", &[("", &Tensor::vector(vec![0f32; 600]))]);
    fails_everywhere(&shell, "-i x=x.npy", &["600", "512"]);
}

#[test]
fn a_tensor_over_the_memory_limit_is_refused_before_it_is_allocated() {
    let graph = Graph::of(&["Expand one shape -> ones", "Exp ones -> y"]).weight("one", &Tensor::scalar(1f32));
    let graph = graph.output("y", F32, "rows columns");
    let square = |side: i64| Tensor::vector(vec![side; 2]);
    // The first is beyond any machine, and the second only beyond the cap on address space.
    for side in [1 << 22, 1 << 16].into_iter().take(if cfg!(target_os = "linux") { 2 } else { 1 }) {
        let folded = Shell::with_model(graph.clone().weight("shape", &square(side)).model());
        fails_everywhere(&folded, "", &["memory"]);
        let fed = Shell::with_model(graph.clone().input("shape", I64, "2").model());
        fed.save("shape.npy", &[("", &square(side))]);
        fails_everywhere(&fed, "-i shape=shape.npy", &["memory"]);
    }
    let shell = Shell::with_model(graph.weight("shape", &square(1024)).model());
    fails_everywhere(&shell, "--memory-limit 1MiB", &["memory limit of 1.0 MiB"]);
    shell.frit("run model.onnx --memory-limit 64MiB").succeeds();
    Shell::with_model(dense()).frit("bench model.onnx --dim batch=1000000000000").fails(&["\"x\"", "memory"]);
}

#[test]
fn an_endless_loop_ends_at_the_timeout() {
    let graph = endless_loop();
    let constant = Shell::with_model(graph.clone().weight("x", &Tensor::scalar(1f32)).output("y", F32, "").model());
    fails_everywhere(&constant, "--timeout 0.2", &["timed out"]);
    let fed = Shell::with_model(graph.input("x", F32, "").output("y", F32, "").model());
    fed.save("x.npy", &[("", &Tensor::scalar(1f32))]);
    fails_everywhere(&fed, "-i x=x.npy --timeout 0.2", &["timed out"]);
}

/// `y = table[indices]`, of constants that are too large to be folded while the model is imported.
fn constant_gather(index: i64) -> Graph {
    let graph = Graph::of(&["Gather table indices -> rows", "Neg rows -> y"]).output("y", F32, "100000");
    graph.weight("table", &Tensor::vector(vec![1f32; 100_000])).weight("indices", &Tensor::vector(vec![index; 100_000]))
}

#[test]
fn a_constant_that_fails_names_its_node() {
    fails_everywhere(&Shell::with_model(constant_gather(1 << 30).model()), "", &["Gather", "out of range"]);
}

#[test]
fn folding_constants_ends_at_the_timeout() {
    // The product takes minutes on the reference interpreter, which is all that there is for its type.
    let graph = Graph::of(&["Expand one shape -> wide", "MatMul wide wide -> y"]).output("y", I64, "3000 3000");
    let graph = graph.weight("one", &Tensor::scalar(1i64)).weight("shape", &Tensor::vector(vec![3000i64; 2]));
    fails_everywhere(&Shell::with_model(graph.model()), "--timeout 0.2", &["timed out"]);
}

#[test]
fn a_failed_run_leaves_the_output_file_as_it_was() {
    let shell = Shell::with_model(dense());
    shell.write("out.npz", "old");
    shell.save("x.npy", &[("", &Tensor::new(&[1, 3], vec![0f32; 3]).unwrap())]);
    shell.frit("run model.onnx -i x=x.npy -o out.npz").fails(&["\"x\""]);
    assert_eq!(fs::read(shell.path("out.npz")).unwrap(), b"old");

    shell.save("x.npy", &[("", &Tensor::new(&[1, 2], vec![0f32; 2]).unwrap())]);
    shell.frit("run model.onnx -i x=x.npy -o absent/out.npz").fails(&["absent"]);
}

#[test]
fn wrong_usage_has_status_two() {
    let lines = [
        "",
        "fly",
        "run",
        "run model.onnx --device abacus",
        "run model.onnx --precision f7",
        "run model.onnx --threads 0",
        "run model.onnx --memory-limit lots",
        "run model.onnx --timeout never",
        "run model.onnx -o out.txt",
        "bench model.onnx --dim batch",
        "bench model.onnx --runs 0",
        "bench model.onnx --runs 1 --seconds 1",
        "verify",
    ];
    let shell = Shell::with_model(dense());
    for line in lines {
        let done = shell.frit(line);
        assert!(done.status == Some(2) && done.stdout.is_empty(), "frit {line}: {done:?}");
    }
}

#[test]
fn text_from_a_model_cannot_drive_the_terminal() {
    let name = "\x1b[2Jy";
    let graph = Graph::of(&[&format!("Relu x -> {name}")]).input("x", F32, name).output(name, F32, "1");
    let shell = Shell::with_model(graph.model());
    shell.save("x.npy", &[("", &Tensor::vector(vec![0f32]))]);
    for line in ["run model.onnx -i x=x.npy", "run model.onnx", "explain model.onnx"] {
        let done = shell.frit(line);
        let text = done.stdout + &done.stderr;
        assert!(text.contains("[2Jy") && !text.contains('\x1b'), "{text:?}");
    }
}
