//! Lets an output that is an input with more rows, such as a key/value cache, grow where it is.

use frit_ir::{Dim, MAX_RANK, Op};

use super::Lowering;
use crate::{Appended, View};

impl Lowering<'_> {
    /// Puts both ends of the pair into the output's buffer, if the output is a concatenation that starts with the input.
    pub(super) fn append(&mut self, (input, output): (usize, usize), outputs: &mut [View]) -> Option<Appended> {
        let (past, present) = (self.graph.inputs().get(input)?.value, self.graph.outputs().get(output)?.value);
        let (node, ty) = (self.graph.producer(present), self.graph.ty(present));
        let Op::Concat(axis) = node.op else { return None };
        if node.inputs[0] != past || ty.shape.iter().any(Dim::depends_on_data) || ty.rank() + 2 > MAX_RANK {
            return None;
        }
        let length = ty.shape[axis].clone();
        let capacity = Dim::from(format!("room for {length}").as_str());
        let roomy = ty.with_axis(axis, &capacity);
        let whole = View::dense(outputs[output].buffer, &roomy);
        self.drafts[whole.buffer.0].ty = roomy;
        outputs[output] = whole.slice(axis, &Dim::ZERO, &length, 1);

        let shape = self.graph.shape(past).to_vec();
        let kept = View { shape: shape.clone(), ..whole.slice(axis, &Dim::ZERO, &shape[axis], 1) };
        let placeholder = self.views[past.index()].replace(kept)?;
        self.drafts[placeholder.buffer.0].ty.shape.extend([capacity, Dim::ZERO]);
        Some(Appended { input, output, axis, length })
    }
}
