//! Results whose size depends on data fit in the memory that there is, or are refused. They never abort the process.

use std::process::Command;

use frit_ir::Tensor;

use crate::models::*;
use crate::shell::{Done, FRIT, Shell};

/// Runs `model.onnx` on one thread, with the address space capped at `mebibytes`.
fn run_capped(shell: &Shell, mebibytes: usize, device: &str) -> Done {
    let line = format!(
        r#"ulimit -v {} && exec "$0" run model.onnx --threads 1 --device {device} -i n=n.npy"#,
        mebibytes << 10
    );
    Command::new("sh").args(["-c", &line, FRIT]).current_dir(shell.path("")).output().unwrap().into()
}

/// A model of `nodes`, which compute `y` from the input `n`, the `i64`s `zero` and `one`, and the `bool` `yes`.
fn sized_by_data(nodes: &[&str], n: &Tensor) -> Shell {
    let graph = Graph::of(nodes).weight("zero", &Tensor::scalar(0i64)).weight("one", &Tensor::scalar(1i64));
    let graph = graph.weight("yes", &Tensor::scalar(true)).input("n", I64, &"1 ".repeat(n.rank()));
    let shell = Shell::with_model(graph.output("y", I64, "").model());
    shell.save("n.npy", &[("", n)]);
    shell
}

const DISTINCT: [&str; 3] = ["Range zero n one -> x", "Unique x -> distinct", "ReduceMax distinct -> y"];

#[test]
fn positions_that_do_not_fit_are_refused() {
    let nodes = ["Expand yes n -> x", "Not x -> no", "Not no -> mask", "NonZero mask -> y"];
    let shell = sized_by_data(&nodes, &Tensor::vector(vec![60_000_000i64]));
    run_capped(&shell, 400, "cpu").fails(&["NonZero", "memory"]);
}

#[test]
fn distinct_elements_fit_or_are_refused_under_any_cap() {
    let shell = sized_by_data(&DISTINCT, &Tensor::scalar(2_000_000i64));
    for device in ["cpu", "reference"] {
        let done = run_capped(&shell, 400, device).succeeds();
        assert!(done.stdout.contains("{1999999}"), "{done:?}");
    }
    let shell = sized_by_data(&DISTINCT, &Tensor::scalar(14_000_000i64));
    run_capped(&shell, 400, "cpu").fails(&["Unique", "memory"]);
}

#[test]
fn a_host_step_counts_what_the_run_holds_already() {
    // The input, a copy of it and the work take 0.8, 0.8 and 2.3 MiB, each of which would fit alone.
    let shell = sized_by_data(&DISTINCT, &Tensor::scalar(100_000i64));
    for device in ["cpu", "reference"] {
        let line = format!("run model.onnx --device {device} -i n=n.npy --memory-limit");
        shell.frit(&format!("{line} 2.5MiB")).fails(&["Unique", "in use", "memory limit of 2.5 MiB"]);
        shell.frit(&format!("{line} 8MiB")).succeeds();
    }
}
