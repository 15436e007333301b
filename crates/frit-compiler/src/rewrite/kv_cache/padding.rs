//! Pads every axis whose length grows with a cache, so that its shape stays the same until the capacity is reached.
//!
//! The true lengths come as data. What lies beyond them is arbitrary, and each operator that would mix it with the rest
//! masks it first. XLA calls these bounded dynamic shapes, and this pass its dynamic padder.

use frit_ir::{
    Attention, Binary, DType, Dim, Expr, Instr, Node, Op, PadMode, Reduction, Relation, Result, Scalar, Sizes, Value,
    ZeroRows, bail, ensure, error,
};

use super::Builder;

/// An index that no axis has.
const NOWHERE: f64 = (1i64 << 48) as f64;

/// Whether padding could make `expr` divide an integer by zero.
fn may_fault(expr: &Expr) -> bool {
    expr.instrs().iter().any(|&(instr, dtype)| match instr {
        Instr::Binary(Binary::Div | Binary::Rem | Binary::Mod, _, divisor) => {
            dtype.is_integer() && !matches!(expr.instrs()[divisor.index()].0, Instr::Const(_))
        }
        _ => false,
    })
}

impl Builder<'_> {
    pub(super) fn get(&self, old: Value) -> Result<Value> {
        self.moved[old.index()].ok_or_else(|| error!(Internal, "{old} is read before it is computed"))
    }

    pub(super) fn grows(&self, dim: &Dim) -> bool {
        dim.any_symbol(|symbol| self.growing.contains(symbol))
    }

    pub(super) fn refuse_growth<'d>(&self, dims: impl IntoIterator<Item = &'d Dim>, what: &str) -> Result<()> {
        ensure!(!dims.into_iter().any(|dim| self.grows(dim)), Unsupported, "the size of {what} depends on that length");
        Ok(())
    }

    /// The padded length of an axis: the capacity, or a multiple of it.
    pub(super) fn bound(&mut self, dim: &Dim) -> Result<Dim> {
        if !self.grows(dim) {
            return Ok(dim.clone());
        }
        ensure!(self.host.knows(dim), Unsupported, "the size {dim} depends on data too");
        if !self.plan.bounded.contains(dim) {
            let mut factors = self.plan.bounded.iter().filter(|known| self.grows(known));
            if let Some(quotient) = factors.find_map(|known| dim.div_exact(known)) {
                return Ok(self.bound(&quotient)? * self.plan.capacity());
            }
            // The capacity must cover it, and would take every cache along if it grew much faster than they do.
            let mut probe = Sizes::default();
            dim.for_each_symbol(&mut |symbol| {
                probe.set(symbol, if self.growing.contains(symbol) { 1 << 20 } else { 8 })
            });
            ensure!(probe.value(dim)? <= 3 << 20, Unsupported, "the size {dim} grows faster than the cache");
            self.plan.bound(dim.clone());
        }
        Ok(self.plan.capacity())
    }

    pub(super) fn bounds(&mut self, shape: &[Dim]) -> Result<Vec<Dim>> {
        shape.iter().map(|dim| self.bound(dim)).collect()
    }

    /// The true values of some sizes, as an `i64` vector.
    pub(super) fn vector(&mut self, dims: &[Dim]) -> Result<Value> {
        let Some(lengths) = self.lengths.filter(|_| dims.iter().any(|dim| self.grows(dim))) else {
            return self.g.sizes(dims);
        };
        ensure!(dims.iter().all(|dim| self.host.knows(dim)), Unsupported, "a size depends on data too");
        let known = &mut self.plan.lengths;
        let start = known.windows(dims.len()).position(|run| run == dims).unwrap_or_else(|| {
            known.extend_from_slice(dims);
            known.len() - dims.len()
        });
        self.g.slice(lengths, 0, start, dims.len())
    }

    pub(super) fn scalar(&mut self, dim: &Dim) -> Result<Value> {
        self.vector(std::slice::from_ref(dim)).and_then(|vector| self.g.reshape(vector, &[]))
    }

    /// `x`, whose true shape is `shape`, with `fill` in the padding of these axes.
    fn mask(
        &mut self,
        mut x: Value,
        shape: &[Dim],
        axes: impl IntoIterator<Item = usize>,
        fill: Value,
    ) -> Result<Value> {
        for axis in axes {
            if self.grows(&shape[axis]) {
                let padded = self.g.shape(x)[axis].clone();
                let operands = [self.g.iota(&padded, axis, shape.len())?, self.scalar(&shape[axis])?, x, fill];
                x = self.g.map(&operands, |e, args| {
                    e.lt(args[0], args[1]).and_then(|is_inside| e.select(is_inside, args[2], args[3]))
                })?;
            }
        }
        Ok(x)
    }

    /// An old value with the identity of `kind` in the padding of these axes.
    fn neutral(&mut self, old: Value, axes: &[usize], kind: Reduction) -> Result<Value> {
        let x = self.get(old)?;
        if kind == Reduction::Sum && self.zero_padded.contains(&old) {
            return Ok(x);
        }
        let identity = self.g.scalar(kind.identity(self.old.dtype(old)))?;
        self.mask(x, self.old.shape(old), axes.iter().copied(), identity)
    }

    /// Old indices into an axis of this true length, as `i64` from its start, with `filler` in their own padding.
    fn indices(&mut self, old: Value, length: &Dim, filler: &Dim) -> Result<Value> {
        let operands = [self.get(old)?, self.scalar(length)?];
        let checked = self.g.map(&operands, |e, args| {
            let index = e.cast(args[0], DType::I64);
            let (is_negative, wrapped) = (e.lt(index, 0.0)?, e.add(index, args[1])?);
            let index = e.select(is_negative, wrapped, index)?;
            let (is_before, is_below_end) = (e.lt(index, 0.0)?, e.lt(index, args[1])?);
            e.select(is_below_end, index, NOWHERE).and_then(|index| e.select(is_before, NOWHERE, index))
        })?;
        let (filler, shape) = (self.scalar(filler)?, self.old.shape(old));
        self.mask(checked, shape, 0..shape.len(), filler)
    }

    /// The starts of an old cache update, made negative where the rows would end in the padding.
    pub(super) fn starts_that_fit(&mut self, node: &Node, axis: usize) -> Result<Value> {
        let (count, length) = (&self.old.shape(node.inputs[1])[axis], &self.old.shape(node.output())[axis]);
        let operands = [self.get(node.inputs[2])?, self.scalar(&(length - count))?, self.scalar(count)?];
        self.g.map(&operands, |e, args| {
            let (is_late, has_rows) = (e.lt(args[1], args[0])?, e.lt(0.0, args[2])?);
            e.binary(Binary::And, is_late, has_rows).and_then(|overflows| e.select(overflows, -1.0, args[0]))
        })
    }

    /// The positions `start + step * i` of an axis, for `i` up to the bound of `len`. Those outside it repeat its ends.
    fn strided(&mut self, x: Value, axis: usize, (start, step): (&Dim, i64), len: &Dim) -> Result<Value> {
        let (count, available) = (self.bound(len)?, self.g.shape(x)[axis].clone());
        if *start == 0 && step == 1 && count == available {
            return Ok(x);
        }
        let operands = [self.g.iota(&count, 0, 1)?, self.scalar(start)?, self.g.size(&(available - 1))?];
        let positions = self.g.map(&operands, |e, args| {
            let position = e.mul(args[0], step as f64).and_then(|offset| e.add(offset, args[1]))?;
            e.min(position, args[2]).and_then(|position| e.max(position, 0.0))
        })?;
        self.g.gather(x, positions, axis)
    }

    /// `before` up to the position `edge` of an axis with this true length, and `after` from there on.
    fn splice(
        &mut self,
        [before, after]: [Value; 2],
        (axis, rank): (usize, usize),
        edge: &Dim,
        length: &Dim,
    ) -> Result<Value> {
        let length = self.bound(length)?;
        let operands = [self.g.iota(&length, axis, rank)?, self.scalar(edge)?, before, after];
        self.g.map(&operands, |e, args| {
            e.lt(args[0], args[1]).and_then(|is_before| e.select(is_before, args[2], args[3]))
        })
    }

    /// The growing axes of a shape, and the number of elements between them.
    fn outline(&self, shape: &[Dim]) -> Vec<Dim> {
        let between = shape.split(|dim| self.grows(dim)).map(Dim::product);
        between.chain(shape.iter().filter(|dim| self.grows(dim)).cloned()).collect()
    }

    /// A reshape that merges or splits a padded axis, and so has to move the elements.
    fn repack(&mut self, x: Value, from: &[Dim], to: &[Dim]) -> Result<Value> {
        let (padded, mut flat) = (self.bounds(to)?, self.g.scalar(0i64)?);
        for (axis, length) in to.iter().enumerate() {
            let operands = [flat, self.scalar(length)?, self.g.iota(&padded[axis], axis, to.len())?];
            flat = self.g.map(&operands, |e, args| e.mul(args[0], args[1]).and_then(|row| e.add(row, args[2])))?;
        }
        let (source, mut place) = (self.g.shape(x).to_vec(), self.g.scalar(0i64)?);
        for (axis, length) in from.iter().enumerate() {
            let (inner, stride) = (Dim::product(&from[axis + 1..]), Dim::product(&source[axis + 1..]));
            let operands =
                [flat, self.scalar(&inner.maximum(1))?, self.scalar(&length.maximum(1))?, self.g.size(&stride)?, place];
            place = self.g.map(&operands, |e, args| {
                let coordinate = e.div(args[0], args[1]).and_then(|outer| e.binary(Binary::Rem, outer, args[2]))?;
                e.mul(coordinate, args[3]).and_then(|offset| e.add(offset, args[4]))
            })?;
        }
        self.g.reshape(x, &[Dim::product(&source)]).and_then(|x| self.g.gather(x, place, 0))
    }

    /// Adds what stands for `node`.
    pub(super) fn translate(&mut self, node: &Node) -> Result<()> {
        let (old, mut is_affected) = (self.old, false);
        node.op.for_each_symbol(&mut |symbol| is_affected |= self.growing.contains(symbol));
        let mut values = node.inputs.iter().copied().chain(node.outputs());
        is_affected |= values.any(|value| old.shape(value).iter().any(|dim| self.grows(dim)));
        let inputs = node.inputs.iter().map(|&input| self.get(input)).collect::<Result<Vec<_>>>()?;
        let outputs: Vec<_> = match is_affected {
            true => vec![self.padded(node, &inputs)?],
            false => self.g.add(node.op.clone(), &inputs)?.outputs().collect(),
        };
        node.outputs().zip(outputs).for_each(|(old, new)| self.moved[old.index()] = Some(new));
        Ok(())
    }

    fn padded(&mut self, node: &Node, inputs: &[Value]) -> Result<Value> {
        let old = self.old;
        ensure!(node.outputs().len() == 1, Unsupported, "{} can't work on padded tensors", node.label());
        let (shape, result) = (|position: usize| old.shape(node.inputs[position]), old.shape(node.output()));
        let keeps_padding = match node.op {
            Op::Transpose(_) | Op::Reshape(_) | Op::Broadcast(_) => true,
            Op::Slice { axis, .. } => !self.grows(&shape(0)[axis]) && !self.grows(&result[axis]),
            _ => false,
        };
        if keeps_padding && self.zero_padded.contains(&node.inputs[0]) {
            self.zero_padded.insert(node.output());
        }
        let (op, mut inputs) = (node.op.clone(), inputs.to_vec());
        let op = match op {
            Op::Sizes(dims) => return self.vector(&dims),
            Op::Iota(length) => Op::Iota(self.bound(&length)?),
            Op::Map(ref expr) if !may_fault(expr) => op,
            Op::Transpose(_) | Op::Scan { .. } => op,
            Op::Broadcast(to) => {
                for (from, to) in shape(0).iter().zip(&to).filter(|(from, to)| **from != 1 && from != to) {
                    if self.grows(from) || self.grows(to) {
                        ensure!(self.bound(from)? == self.bound(to)?, Unsupported, "{} may repeat it", node.label());
                        self.plan.require(from.clone(), Relation::Equal, to.clone());
                    }
                }
                Op::Broadcast(self.bounds(&to)?)
            }
            Op::Reshape(to) if self.outline(shape(0)) == self.outline(&to) => Op::Reshape(self.bounds(&to)?),
            Op::Reshape(to) if !self.from_state.contains(&node.inputs[0]) => {
                return self.repack(inputs[0], shape(0), &to);
            }
            Op::Slice { ref start, ref len, .. } if !self.grows(start) && !self.grows(len) => op,
            Op::Slice { axis, start, len, step } => return self.strided(inputs[0], axis, (&start, step), &len),
            Op::Concat(axis)
                if !self.grows(&result[axis]) && (0..inputs.len()).all(|at| !self.grows(&shape(at)[axis])) =>
            {
                op
            }
            Op::Concat(axis) => {
                let (mut whole, mut edge) = (None, Dim::ZERO);
                for (at, &part) in inputs.iter().enumerate().filter(|&(at, _)| shape(at)[axis] != 0) {
                    let part = self.strided(part, axis, (&(Dim::ZERO - &edge), 1), &result[axis])?;
                    let splice = |before| self.splice([before, part], (axis, result.len()), &edge, &result[axis]);
                    (whole, edge) = (Some(whole.map_or(Ok(part), splice)?), &edge + &shape(at)[axis]);
                }
                return whole.ok_or_else(|| error!(Internal, "a growing axis has no parts"));
            }
            Op::Pad { pads, mode: PadMode::Constant } => {
                let (mut x, fill) = (inputs[0], inputs[1]);
                for (axis, (before, _)) in pads.iter().enumerate().filter(|(_, pads)| pads.0 != 0 || pads.1 != 0) {
                    let (along, length) = ((axis, result.len()), &result[axis]);
                    x = self.strided(x, axis, (&(Dim::ZERO - before), 1), length)?;
                    x = self.splice([fill, x], along, before, length)?;
                    x = self.splice([x, fill], along, &(before + &shape(0)[axis]), length)?;
                }
                return Ok(x);
            }
            Op::Reduce { kind: Reduction::Mean, ref axes } | Op::Normalize { ref axes, .. }
                if axes.iter().all(|&axis| !self.grows(&shape(0)[axis])) =>
            {
                op
            }
            Op::Reduce { kind, ref axes } if kind != Reduction::Mean => {
                inputs[0] = self.neutral(node.inputs[0], axes, kind)?;
                op
            }
            Op::Softmax { axis, .. } => {
                inputs[0] = self.neutral(node.inputs[0], &[axis], Reduction::Max)?;
                op
            }
            Op::MatMul => {
                inputs[0] = self.neutral(node.inputs[0], &[result.len() - 1], Reduction::Sum)?;
                inputs[1] = self.neutral(node.inputs[1], &[result.len() - 2], Reduction::Sum)?;
                op
            }
            Op::CheckIndices(length) => {
                inputs[0] = self.indices(node.inputs[0], &length, &Dim::ZERO)?;
                Op::CheckIndices(self.bound(&length)?)
            }
            Op::Gather(axis) => {
                inputs[1] = self.indices(node.inputs[1], &shape(0)[axis], &Dim::ZERO)?;
                op
            }
            Op::Scatter { axis, .. } if !self.from_state.contains(&node.inputs[0]) => {
                // The padding's updates go to a spare position at the end.
                let length = self.g.shape(inputs[0])[axis].clone();
                let spare = self.g.ty(inputs[0]).with_axis(axis, 1);
                let spare = self.g.fill(Scalar::from_i128(spare.dtype, 0), &spare.shape)?;
                inputs[0] = self.g.concat(&[inputs[0], spare], axis)?;
                inputs[1] = self.indices(node.inputs[1], &shape(0)[axis], &length)?;
                return self.g.apply(op, &inputs).and_then(|written| self.g.slice(written, axis, 0, length));
            }
            Op::CacheUpdate { axis, length, truncates } => {
                self.refuse_growth(shape(1), "a cache's new rows")?;
                inputs[0] = self.neutral(node.inputs[0], &[axis], Reduction::Sum)?;
                inputs[2] = self.starts_that_fit(node, axis)?;
                Op::CacheUpdate { axis, length: self.bound(&length)?, truncates }
            }
            Op::Attention(settings) => return self.attention(node, settings, inputs),
            _ => bail!(Unsupported, "{} can't work on padded tensors", node.label()),
        };
        self.g.apply(op, &inputs)
    }

    /// Attention whose key ranges end where the padding starts.
    fn attention(&mut self, node: &Node, settings: Attention, mut inputs: Vec<Value>) -> Result<Value> {
        let [q, k] = [0, 1].map(|position| self.old.shape(node.inputs[position]));
        let (rank, keys) = (q.len(), &k[k.len() - 2]);
        self.refuse_growth([&q[rank - 1]], "a head")?;
        if !self.grows(keys) {
            return self.g.apply(Op::Attention(settings), &inputs);
        }
        ensure!(settings.outside_counts_below().is_none(), Unsupported, "{} would attend to padding", node.label());
        if settings.zero_rows == ZeroRows::None {
            // With no keys at all the result is zeros, but with all of them hidden it is NaN.
            self.plan.require(1.into(), Relation::AtMost, keys.clone());
        }
        let count = self.scalar(keys).and_then(|count| self.g.cast(count, DType::I32))?;
        let ends = match inputs.pop_if(|_| settings.has_ends) {
            Some(ends) => self.g.binary(Binary::Min, ends, count)?,
            None => self.g.raise_rank(count, rank)?,
        };
        inputs.push(ends);
        self.g.apply(Op::Attention(Attention { has_ends: true, ..settings }), &inputs)
    }
}
