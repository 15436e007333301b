//! `verify --against reference`.

use std::process::Command;

use frit_ir::{DType, Limits, Tensor};
use serde_json::Value as Json;

use crate::models::*;
use crate::shell::{Done, FRIT, Shell};

/// Numbers from 0 to `scale` with no pattern that rounding could exploit.
fn matrix(rows: usize, columns: usize, scale: f32) -> Tensor {
    let number = |at: usize| (at as f64 * 0.754_877_666_246_692_7).fract() as f32 * scale;
    Tensor::new(&[rows, columns], (1..=rows * columns).map(number).collect()).unwrap()
}

/// A GPU's driver reserves more address space than [`Shell::command`] allows.
fn frit(shell: &Shell, line: &str) -> Done {
    Command::new(FRIT).args(line.split_whitespace()).current_dir(shell.path("")).output().unwrap().into()
}

#[track_caller]
fn verdict(shell: &Shell, flags: &str) -> Json {
    let done = frit(shell, &format!("verify model.onnx --against reference --json {flags}"));
    let verdict: Json = serde_json::from_str(&done.stdout).unwrap_or_else(|_| panic!("{done:?}"));
    assert_eq!(done.status, Some(i32::from(verdict["passed"] != true)));
    verdict
}

/// The first GPU of each kind.
fn gpus() -> Vec<&'static str> {
    let listed = frit(&Shell::new(), "devices").succeeds().stdout;
    let is_required =
        cfg!(feature = "wgpu") && std::env::var("FRIT_TEST_REQUIRE").is_ok_and(|all| all.contains("wgpu"));
    assert!(listed.contains("wgpu:0") || !is_required, "{listed}");
    ["cuda:0", "wgpu:0"].into_iter().filter(|gpu| listed.contains(gpu)).collect()
}

/// Three layers. The second one's results are about `250 * gain`, and the third takes the gain off again.
///
/// With the weights on the left they stay three steps, and so store what lies between them.
fn layers(gain: f32) -> Shell {
    let nodes = [
        "MatMul w x -> first",
        "Relu first -> small",
        "MatMul loud small -> second",
        "Relu second -> large",
        "MatMul w large -> third",
        "Div third gain -> y",
    ];
    let graph = Graph::of(&nodes).weight("w", &matrix(32, 32, 1.0)).weight("loud", &matrix(32, 32, 2.0 * gain));
    Shell::with_model(
        graph.weight("gain", &Tensor::scalar(gain)).input("x", F32, "32 5").output("y", F32, "32 5").model(),
    )
}

#[test]
fn an_overflow_in_f16_is_traced_to_its_fused_step() {
    for gpu in gpus() {
        let found = verdict(&layers(1000.0), &format!("--device {gpu} --precision f16"));
        let first = &found["departures"][0];
        assert!(found["passed"] == false && first["step"] == 1 && first["cause"] == "overflow", "{found}");
        let nodes = first["origins"].to_string();
        assert!(nodes.contains("second") && nodes.contains("large") && !nodes.contains("first"), "{nodes}");
        assert_eq!(found["outputs"][0]["name"], "y");

        for (gain, precision) in [(1.0, "f16"), (1000.0, "f32")] {
            let found = verdict(&layers(gain), &format!("--device {gpu} --precision {precision}"));
            assert!(found["passed"] == true && found["departures"][0].is_null(), "{found}");
        }
    }
}

#[test]
fn a_step_that_magnifies_rounding_is_told_from_one_that_errs() {
    let graph = Graph::of(&["MatMul x w -> sums", "Mul sums gain -> angles", "Sin angles -> y"]);
    let graph = graph.weight("w", &matrix(300, 16, 1.0)).weight("gain", &Tensor::scalar(1e4f32));
    let fused = graph.input("x", F32, "7 300").output("y", F32, "7 16");
    let apart = fused.clone().output("sums", F32, "7 16");
    for (graph, step, cause) in [(fused, 0, "step"), (apart, 1, "inherited")] {
        let shell = Shell::with_model(graph.model());
        let found = verdict(&shell, "");
        assert!(found["departures"][0]["step"] == step && found["departures"][0]["cause"] == cause, "{found}");
        let text = shell.frit("verify model.onnx --against reference").stdout;
        assert!(text.contains(&format!("first divergence at step {step}")) && text.contains("Sin"), "{text}");
        assert_eq!(verdict(&shell, "--l2 10")["passed"], true);
    }
}

#[test]
fn a_difference_that_no_step_makes_is_put_down_to_a_rewrite() {
    // The square overflows in `f16`, but not in the `f32` that the CPU computes it in.
    let graph = Graph::of(&["Mul x x -> square", "Div square x -> y"]).input("x", F16, "").output("y", F16, "");
    let shell = Shell::with_model(graph.model());
    shell.save("x.npy", &[("", &Tensor::scalar(300f32).cast(DType::F16, &Limits::default()).unwrap())]);
    let done = shell.frit("verify model.onnx --against reference -i x=x.npy");
    assert!(done.status == Some(1) && done.stdout.contains("pass \"upcast\""), "{done:?}");
}

#[test]
fn steps_are_followed_through_views_loops_and_sizes_that_depend_on_data() {
    let body = Graph::of(&["Identity go -> again", "Sin old -> new"]).input("i", I64, "").input("go", BOOL, "");
    let body = body.input("old", F32, "1 m").output("again", BOOL, "").output("new", F32, "1 m");
    let graph = Graph::of(&["Greater x half -> mask", "NonZero mask -> places", "Gather x places -> kept"]);
    let graph = graph.node(node("Loop trips yes kept -> turned").subgraph("body", &body));
    let graph = graph.node(node("Transpose turned -> column")).node(node("Exp column -> y"));
    let graph = graph.weight("half", &Tensor::scalar(0.5f32)).weight("trips", &Tensor::scalar(3i64));
    let shell = Shell::with_model(
        graph.weight("yes", &Tensor::scalar(true)).input("x", F32, "n").output("y", F32, "m 1").model(),
    );
    // Under the memory limit, the steps' results are fetched a few at a time.
    let settings = ["--dim n=0".to_owned(), "--dim n=5000 --memory-limit 150KiB --threads 1".to_owned()];
    for flags in settings.into_iter().chain(gpus().iter().map(|gpu| format!("--dim n=37 --device {gpu}"))) {
        let found = verdict(&shell, &flags);
        assert!(found["passed"] == true && found["repeatable"] == true && found["departures"][0].is_null(), "{found}");
        assert!(found["steps"].as_u64() >= Some(5), "{found}");
    }
}

#[test]
fn wrong_usage_is_refused() {
    let shell = Shell::with_model(dense());
    shell.frit("verify model.onnx --against reference --device reference").fails(&["choose another"]);
    for flags in ["model.onnx --against reference", "--against cpu", "--dim batch=2"] {
        assert_eq!(shell.frit(&format!("verify model.onnx {flags}")).status, Some(2), "{flags}");
    }
}
