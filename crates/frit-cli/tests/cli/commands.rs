//! Each command on good input.

use std::fs;
use std::process::Stdio;

use frit_formats::file;
use frit_formats::onnx::{OnnxValue, read_tensor, write_tensor, write_value};
use frit_ir::Tensor;

use crate::models::*;
use crate::shell::{Done, Shell, repository};

fn row(values: [f32; 2]) -> Tensor {
    Tensor::new(&[1, 2], values.to_vec()).unwrap()
}

#[test]
fn run_reads_and_writes_every_format() {
    let shell = Shell::with_model(dense());
    let (x, y) = (row([3.0, 1.0]), row([5.0, 0.0]));
    shell.save("x.npy", &[("", &x)]);
    shell.save("in.npz", &[("x", &x)]);
    shell.save("in.safetensors", &[("x", &x)]);
    shell.write("in/input_0.pb", write_tensor("", &x));
    for inputs in
        ["-i x=x.npy", "-i x.npy", "-i x=in/input_0.pb", "--inputs in", "--inputs in.npz", "--inputs in.safetensors"]
    {
        let done = shell.frit(&format!("run model.onnx {inputs}")).succeeds();
        assert_eq!((&done.stdout[..], &done.stderr[..]), ("y: f32[1, 2] {5.0, 0.0}\n", ""), "{inputs}");
    }
    for (file, name) in [("y.npy", ""), ("out.npz", "y"), ("out.safetensors", "y")] {
        assert_eq!(shell.frit(&format!("run model.onnx -i x=x.npy -o {file}")).succeeds().stdout, "");
        assert_eq!(shell.load(file), [(name.into(), y.clone())]);
    }
    shell.frit("run model.onnx -i x=x.npy -o new/folder/").succeeds();
    let saved = file::open(&shell.path("new/folder/output_0.pb")).unwrap();
    assert_eq!(read_tensor(saved).unwrap(), ("y".into(), y));
}

#[test]
fn accidents_and_extras_get_a_note() {
    let shell = Shell::with_model(dense());
    shell.save("in.npz", &[("x", &Tensor::new(&[1, 2], vec![3f64, 1.0]).unwrap()), ("labels", &Tensor::scalar(1))]);
    let done = shell.frit("run model.onnx --inputs in.npz").succeeds();
    let done = done.says(&["note: converted input \"x\" from f64 to f32", "note: skipped \"labels\""]);
    assert_eq!(done.stdout, "y: f32[1, 2] {5.0, 0.0}\n");
}

#[test]
fn sequences_and_optionals_go_in_and_out() {
    let list = || sequence_type(tensor_type(F32, "n"));
    let graph = Graph::of(&["SequenceErase list -> rest", "OptionalHasElement maybe -> has"]);
    let graph = graph.typed_input("list", list()).typed_input("maybe", optional_type(tensor_type(F32, "1")));
    let shell = Shell::with_model(graph.typed_output("rest", list()).output("has", BOOL, "").model());
    let tensors = vec![Tensor::vector(vec![1f32, 2.0]), Tensor::vector(vec![3f32])];
    shell.write("in/input_0.pb", write_value("", &OnnxValue::Sequence(tensors.clone())));
    let printed = shell.frit("run model.onnx --inputs in").succeeds().stdout;
    assert_eq!(printed, "rest: a sequence of 1\n  f32[2] {1.0, 2.0}\nhas: bool[] {false}\n");

    shell.write("in/input_1.pb", write_value("", &OnnxValue::Optional(Some(Box::new(tensors[1].clone().into())))));
    shell.frit("run model.onnx --inputs in -o in").succeeds();
    let saved = |name| fs::read(shell.path(name)).unwrap();
    assert_eq!(saved("in/output_0.pb"), write_value("rest", &OnnxValue::Sequence(tensors[..1].to_vec())));
    assert_eq!(saved("in/output_1.pb"), write_tensor("has", &Tensor::scalar(true)));
    shell.frit("run model.onnx --inputs in -o out.npz").fails(&["\"rest\" is not a tensor"]);
    shell.frit("run model.onnx --inputs in -o out.npy").fails(&["one output"]);
}

#[test]
fn bench_makes_up_inputs_and_prints_its_figures() {
    let shell = Shell::with_model(dense());
    let done = shell.frit("bench model.onnx --dim batch=5 --runs 7 --threads 1 --json");
    let report = done.says(&["f32[5, 2]", "batch=5"]).json();
    for figure in ["median_ms", "p99_ms", "first_ms"] {
        assert!(report[figure].is_f64(), "{report}");
    }
    assert_eq!(report["peak_mb"].is_f64(), cfg!(target_os = "linux"));
    assert!(report["runs"] == 7 && report["threads"] == 1 && report["device"] == "cpu" && report["precision"] == "f32");
    assert!(shell.frit("bench model.onnx --seconds 0").succeeds().stdout.contains("median"));
    assert_eq!(shell.frit("bench model.onnx --vary batch=2..9 --runs 11 --json").json()["runs"], 11);
    shell.frit("bench model.onnx --vary rows=2..9").fails(&["\"rows\"", "\"batch\""]);
    shell.frit("bench model.onnx --dim rows=5").fails(&["\"rows\"", "\"batch\""]);
}

#[test]
fn a_dummy_cache_is_empty_and_given_inputs_set_the_other_sizes() {
    let graph = Graph::of(&["Neg x -> y"]).input("x", F32, "s0 s1").input("mask", I64, "s0 s1");
    let shell = Shell::with_model(graph.input("past_key_values", F32, "s0 s2").output("y", F32, "s0 s1").model());
    shell.frit("explain model.onnx").succeeds().says(&["s0=1, s1=128, s2=0"]);
    shell.save("x.npy", &[("", &row([0.0; 2]))]);
    shell.frit("explain model.onnx -i x=x.npy").succeeds().says(&["\"mask\": i64[1, 2]"]);
    shell.frit("explain model.onnx -i x=x.npy --dim s1=3").fails(&["\"s1\"", "already 2"]);
}

#[test]
fn a_dummy_graph_has_nodes_for_its_edges() {
    let graph = Graph::of(&["Gather x ends -> y"]).input("x", F32, "s0 4").input("ends", I64, "2 s1");
    let shell = Shell::with_model(graph.output("y", F32, "2 s1 4").model());
    shell.frit("explain model.onnx").succeeds().says(&["s0=128, s1=128"]);
    shell.save("ends.npy", &[("", &Tensor::new(&[2, 1], vec![3i64, 700]).unwrap())]);
    shell.frit("explain model.onnx -i ends=ends.npy").succeeds().says(&["s0=701"]);
}

#[test]
fn explain_shows_what_was_fused() {
    let shell = Shell::with_model(dense());
    let report = shell.frit("explain model.onnx --json --measure").json();
    assert!(report["nodes"] == 2 && report["kernels"] == 1 && report["fallbacks"] == serde_json::json!([]), "{report}");
    assert!(["arena_bytes", "live_bytes", "weight_bytes"].iter().all(|figure| report[figure].is_u64()), "{report}");
    assert!(report["steps"][0]["ms"].is_f64(), "{report}");
    let text = shell.frit("explain model.onnx").succeeds().stdout;
    assert!(text.contains("MatMul") && text.contains("Relu"), "{text}");
}

#[test]
fn a_costly_fallback_gets_a_warning_and_strictness_refuses_any() {
    const F64: u64 = 11;
    let graph = Graph::of(&["Conv x x -> y"]).input("x", F64, "n n 2").output("y", F64, "n n 1");
    let shell = Shell::with_model(graph.model());
    let warnings = |side| {
        shell.frit(&format!("bench model.onnx --runs 1 --dim n={side}")).succeeds().stderr.matches("warning: ").count()
    };
    assert_eq!((warnings(2), warnings(130)), (0, 1));
    shell.frit("bench model.onnx --runs 1 --strict").fails(&["no kernel for conv of f64"]);
    Shell::with_model(dense()).frit("bench model.onnx --runs 1 --strict").succeeds();
}

#[test]
fn flags_override_the_profile() {
    let shell = Shell::with_model(dense());
    shell.write("profile.toml", "threads = 3\nfusion = false\n");
    assert_eq!(shell.frit("bench model.onnx --runs 1 --json --profile profile.toml").json()["threads"], 3);
    assert_eq!(shell.frit("bench model.onnx --runs 1 --json --profile profile.toml --threads 2").json()["threads"], 2);
    assert_eq!(shell.frit("explain model.onnx --json --profile profile.toml").json()["kernels"], 2);
    shell.write("profile.toml", "treads = 3\n");
    shell.frit("bench model.onnx --profile profile.toml").fails(&["profile.toml", "treads"]);
}

#[test]
fn devices_lists_the_cpu() {
    let shell = Shell::new();
    assert_eq!(shell.frit("devices --json").json()[0]["name"], "cpu");
    let portable = Done::from(shell.command("devices").env("FRIT_ISA", "portable").output().unwrap()).succeeds();
    assert!(portable.stdout.starts_with("cpu") && portable.stdout.contains("portable"), "{portable:?}");
}

#[cfg(feature = "wgpu")]
#[test]
fn kernels_print_in_every_language_without_a_gpu() {
    let shell = Shell::with_model(dense());
    for (language, entry) in [("cuda", "__global__"), ("wgsl", "@compute"), ("msl", "kernel void")] {
        let done = shell.frit(&format!("explain model.onnx --kernels {language}")).succeeds();
        assert!(done.stdout.starts_with("// Kernel 1") && done.stdout.contains(entry), "{done:?}");
    }
}

#[cfg(feature = "gpu")]
#[test]
fn the_cache_is_shown_and_cleared() {
    let (shell, folder) = (Shell::new(), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("old.frit-kernel"), "stale").unwrap();
    for (line, words) in [("cache info", "kernels  1"), ("cache clear", "removed 1"), ("cache info", "kernels  0")] {
        let done = Done::from(shell.command(line).env("FRIT_CACHE_DIR", folder.path()).output().unwrap()).succeeds();
        assert!(done.stdout.contains(words), "{done:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let shell = Shell::with_model(dense());
    let done = Done::from(shell.command("explain model.onnx").stdout(Stdio::from(writer)).output().unwrap());
    assert!(!done.succeeds().stderr.contains("error"));
}

#[test]
fn verify_goes_on_after_a_failure() {
    let shell = Shell::new();
    for (case, first) in [("a_broken", 5.0), ("b_wrong", 5.1), ("c_right", 5.0)] {
        shell.write(&format!("{case}/model.onnx"), dense());
        shell.write(&format!("{case}/test_data_set_0/input_0.pb"), write_tensor("", &row([3.0, 1.0])));
        shell.write(&format!("{case}/test_data_set_0/output_0.pb"), write_tensor("", &row([first, 0.0])));
    }
    shell.write("a_broken/model.onnx", "");
    let done = shell.frit("verify .");
    let starts =
        ["FAIL a_broken: refused: ", "FAIL b_wrong: wrong: set 0: output \"y\"", "ok   c_right", "1 passed, 2 failed"];
    let as_expected = done.stdout.lines().zip(starts).filter(|(line, start)| line.starts_with(start)).count();
    assert!(done.status == Some(1) && as_expected == 4, "{done:?}");
    for tolerance in ["--rtol 0.1", "--atol 0.2", "--l2 0.1"] {
        assert!(
            shell
                .frit(&format!("verify b_wrong c_right {tolerance}"))
                .succeeds()
                .stdout
                .ends_with("2 passed, 0 failed\n")
        );
    }
    assert_eq!(shell.frit("verify c_right --json").json()["status"], "passed");
    shell.frit("verify c_right/test_data_set_0").fails(&["no model.onnx"]);
}

#[cfg(target_os = "linux")]
#[test]
fn verify_outlives_a_case_that_kills_its_process() {
    let shell = Shell::new();
    shell.write("a/model.onnx", endless_loop().input("x", F32, "").output("y", F32, "").model());
    shell.write("a/test_data_set_0/input_0.pb", write_tensor("", &Tensor::scalar(1f32)));
    shell.write("b/model.onnx", dense());
    shell.write("b/test_data_set_0/input_0.pb", write_tensor("", &row([3.0, 1.0])));
    shell.write("b/test_data_set_0/output_0.pb", write_tensor("", &row([5.0, 0.0])));
    // Each process is killed once it has used this many seconds of CPU time.
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"ulimit -t 2 && exec "$0" verify a b --threads 1"#, crate::shell::FRIT]);
    let done = Done::from(command.current_dir(shell.path("")).output().unwrap());
    assert!(
        done.stdout.starts_with("FAIL a: crashed") && done.stdout.ends_with("ok   b\n1 passed, 1 failed\n"),
        "{done:?}"
    );
}

#[test]
fn the_field_cases_pass_on_every_device() {
    for settings in ["--device reference", "--threads 1", "--threads 3"] {
        let mut command = Shell::new().command(&format!("verify {settings}"));
        let done = Done::from(command.current_dir(repository("tests")).arg("field-cases").output().unwrap());
        assert!(done.succeeds().stdout.ends_with(" passed, 0 failed\n"));
    }
}
