//! Describes and times the steps of a run.

use frit_compiler::{Engine, Inputs, Operand, Report, Runner as _, Stored, median_times};
use frit_ir::{Limits, Result, Sizes};

use crate::binding::{Binding, Stage};
use crate::runner::Runner;

pub fn inspect(runner: &mut Runner, inputs: Inputs<'_, '_>, timed_runs: usize, limits: &Limits) -> Result<Report> {
    let steps = runner.loaded.program.steps.len();
    let mut outputs: Vec<_> = runner.loaded.program.outputs.iter().map(|_| Stored::default()).collect();
    let mut run = |runner: &mut Runner| {
        runner.execute(&|position| Operand::Host(inputs(position)), &mut outputs, &Sizes::default(), limits)
    };
    run(runner)?;

    let seconds = median_times(timed_runs, || {
        runner.times = Some(vec![0.0; steps]);
        let (outcome, times) = (run(runner), runner.times.take());
        outcome.map(|()| times.unwrap_or_default())
    })?;
    let mut report = Report { weight_bytes: runner.loaded.weight_bytes, ..Report::default() };
    describe(runner, &seconds, 0, &mut report)?;
    Ok(report)
}

/// Adds the steps of the runner's last run. A subprogram that has never run has none.
fn describe(runner: &Runner, seconds: &[Option<f64>], depth: usize, report: &mut Report) -> Result<()> {
    let Some(bindings) = runner.bindings.iter().map(|bindings| bindings.first()).collect::<Option<Vec<_>>>() else {
        return Ok(());
    };
    let (loaded, sizes) = (&runner.loaded, &runner.sizes);
    let scratch = |binding: &&Binding| binding.scratch_bytes * loaded.machine.threads() + binding.shared_bytes;
    let (mut offsets, mut arena_bytes) = (Vec::new(), 0);
    for Binding { plan, .. } in &bindings {
        offsets.extend(plan.offsets.iter().map(|&(buffer, offset)| (buffer, arena_bytes + offset)));
        arena_bytes += plan.bytes;
    }
    let first_buffer = report.add_buffers(&loaded.program, sizes, offsets);
    report.arena_bytes += arena_bytes;
    report.live_bytes += loaded.planner.live_bytes(&loaded.program, sizes)?;
    report.scratch_bytes += bindings.iter().map(scratch).max().unwrap_or(0);

    report.fusions.extend(loaded.program.fusions.iter().map(|opportunity| opportunity.at(sizes)));

    let mut ran = Vec::new();
    for binding in bindings {
        let kernels = binding.thunks.iter().flat_map(|thunk| (thunk.step..).zip(thunk.body.describe()));
        ran.extend(kernels.map(|(step, kernel)| (step, Engine::Kernel, kernel)));
        let on_host =
            binding.stages.iter().filter_map(|stage| if let Stage::Host(step) = stage { Some(*step) } else { None });
        ran.extend(on_host.map(|step| (step, loaded.program.steps[step].host_engine(), String::new())));
    }
    ran.sort_by_key(|&(position, ..)| position);
    for (position, engine, kernel) in ran {
        let mut step = loaded.program.steps[position].report(sizes, engine, kernel).counting_from(first_buffer);
        (step.depth, step.seconds) = (depth, seconds.get(position).copied().flatten());
        report.steps.push(step);
        runner.children[position].iter().flatten().try_for_each(|child| describe(child, &[], depth + 1, report))?;
    }
    Ok(())
}
