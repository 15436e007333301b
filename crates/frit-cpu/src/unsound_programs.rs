//! Loading and running are safe, so they must refuse any program that would make a kernel misbehave.

use frit_compiler::{Backend, BufferId, Options, Program, View, compile};
use frit_ir::{DType, Dim, Graph, Limits, Op, Result, Tensor, TensorType};

use crate::{Cpu, Isa};

/// Runs a matmul by a weight and then two softmaxes, after `spoil` has changed their program.
fn run(spoil: impl FnOnce(&mut Program)) -> Result<()> {
    let (mut g, cpu, limits) = (Graph::new(), Cpu::new(Isa::from_env().unwrap(), 1), Limits::default());
    let x = g.input("x", TensorType::new(DType::F32, [Dim::from("n"), 4.into()]))?;
    let y = g.constant(Tensor::new(&[4, 4], vec![0.3f32; 16])?).and_then(|w| g.matmul(x, w))?;
    let y = g.softmax(y, 0).and_then(|y| g.softmax(y, 1))?;
    g.output("y", y);
    let mut program = compile(&g, &cpu, &Options::default())?;
    spoil(&mut program);
    let x = Tensor::new(&[4, 4], vec![1f32; 16])?;
    cpu.load(program, &limits)?.runner().run(&[x], 1, &limits).map(drop)
}

#[track_caller]
fn refused(cause: &str, spoil: impl FnOnce(&mut Program)) {
    let message = run(spoil).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

fn weight(program: &Program) -> BufferId {
    program.steps[0].inputs[1].buffer
}

fn scores(program: &Program) -> BufferId {
    program.steps[0].outputs[0].buffer
}

#[test]
fn the_unspoiled_program_runs() {
    run(|_| ()).unwrap();
}

#[test]
fn a_view_has_the_type_of_its_buffer() {
    for (dtype, cause) in [(DType::U8, "its buffer holds u8"), (DType::F16, "its buffer holds f16")] {
        for buffer in [scores, weight] {
            refused(cause, |p| {
                let id = buffer(p);
                p.buffers[id.0].dtype = dtype;
            });
        }
    }
    refused("differs from the tensor that it holds", |p| p.buffers[0].dtype = DType::U8);
}

#[test]
fn weights_and_inputs_are_not_written() {
    refused("it writes to the weight", |p| p.steps[2].outputs[0].buffer = weight(p));
    refused("it writes to the input", |p| p.steps[2].outputs[0].buffer = p.inputs[0].buffer);
    refused("it can't run in place", |p| p.steps[0].overwrites = Some(0));
}

#[test]
fn a_view_stays_inside_its_buffer() {
    refused("leaves its buffer", |p| p.steps[2].outputs[0].offset = 1.into());
    refused("is no buffer", |p| p.steps[0].inputs[0].buffer = BufferId(99));
    refused("differs from the tensor that it holds", |p| p.buffers[1].count = 1000.into());
    refused("differs from the tensor that it holds", |p| {
        let id = weight(p);
        p.buffers[id.0].count = 1000.into();
    });
}

#[test]
fn a_step_follows_its_type_rule() {
    refused("cannot multiply", |p| p.steps[0].inputs[1].shape[0] = 2.into());
    refused("does not fit", |p| p.steps[2].outputs[0].shape[0] = 1.into());
    refused("does not take 1 inputs", |p| p.steps[2].op = Op::MatMul);
    refused("the segments don't cover the steps", |p| p.segments[0].end = 2);
}

#[test]
fn a_step_does_not_write_over_its_operands() {
    refused("twice", |p| p.steps[2].outputs[0].strides[0] = Dim::ONE);
    refused("would write", |p| {
        p.steps[1].overwrites = None;
        p.steps[0].inputs[0] = View { buffer: p.outputs[0].buffer, ..p.steps[0].inputs[0].clone() };
        p.steps[0].outputs[0].buffer = p.outputs[0].buffer;
        p.steps[1].inputs[0].buffer = p.outputs[0].buffer;
    });
}
