//! The reference interpreter as a device.

use std::sync::Arc;

use frit_compiler::{
    BufferReport, Engine, Executable, Inputs, Operand, Operands, Report, Role, Runner, StepReport, Stored,
};
use frit_ir::{Graph, Limits, Op, Result, Sizes, Tensor, Value, bail, ensure, eval};

#[derive(Clone)]
pub struct Reference(pub Arc<Graph>);

impl Executable for Reference {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(Self::clone(&self))
    }
}

impl Runner for Reference {
    fn execute(&mut self, inputs: Operands<'_, '_>, outputs: &mut [Stored], _: &Sizes, limits: &Limits) -> Result<()> {
        let copy = |position| match inputs(position) {
            Operand::Host(input) => Tensor::from_bytes(input.dtype, input.shape, input.bytes),
            Operand::Device(_) => bail!(Input, "input {position} is on another device"),
        };
        let inputs = (0..self.0.inputs().len()).map(copy).collect::<Result<Vec<_>>>()?;
        let results = eval::evaluate(&self.0, &inputs, limits)?;
        outputs.iter_mut().zip(results).for_each(|(output, result)| *output = Stored::Host(result));
        Ok(())
    }

    fn inspect(&mut self, _: Inputs<'_, '_>, timed_runs: usize, _: &Limits) -> Result<Report> {
        ensure!(timed_runs == 0, Unsupported, "the reference interpreter does not time its steps");
        let mut report = Report::default();
        let ty = |value: Value| self.0.ty(value).to_string();
        report.buffers = vec![BufferReport { role: Role::Arena(0), bytes: 0 }; self.0.value_count()];
        for (ports, role) in [(self.0.outputs(), Role::Output as fn(_) -> _), (self.0.inputs(), Role::Input)] {
            ports.iter().for_each(|port| report.buffers[port.value.index()].role = role(port.name.clone()));
        }
        for node in self.0.nodes() {
            match &node.op {
                Op::Input(_) => {}
                Op::Constant(literal) => {
                    let bytes = literal.0.bytes().len();
                    report.buffers[node.output().index()] = BufferReport { role: Role::Weight, bytes };
                    report.weight_bytes += bytes;
                }
                op => report.steps.push(StepReport {
                    operation: op.to_string(),
                    origins: node.origin.iter().cloned().collect(),
                    inputs: node.inputs.iter().copied().map(ty).collect(),
                    outputs: node.outputs().map(ty).collect(),
                    engine: Engine::Fallback,
                    reads: node.inputs.iter().map(|value| value.index()).collect(),
                    writes: node.outputs().map(Value::index).collect(),
                    ..StepReport::default()
                }),
            }
        }
        Ok(report)
    }

    fn memory(&self) -> usize {
        0
    }
}
