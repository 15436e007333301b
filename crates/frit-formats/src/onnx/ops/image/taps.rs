//! Interpolation as weighted sums of neighboring cells.

use frit_ir::{Binary, DType, Dim, ExprBuilder, Graph, Op, Reg, Result, Scalar, Unary, Value};

use super::window::flat_index;
use frit_nn::compose::{Compose, within};

/// How a cell's weight falls with its distance.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Linear,
    /// Keys' cubic convolution, with this coefficient.
    Cubic(f64),
}

impl Filter {
    /// The distance from which on the weight is zero.
    pub fn radius(self) -> usize {
        if self == Self::Linear { 1 } else { 2 }
    }

    fn weight(self, e: &mut ExprBuilder, distance: Reg) -> Result<Reg> {
        let Self::Cubic(a) = self else { return e.sub(1.0, distance).and_then(|weight| e.max(weight, 0.0)) };
        let mut cubic = |coefficients: [f64; 4]| {
            let highest = e.constant(Scalar::from_f64(e.dtype(distance), coefficients[0]));
            coefficients[1..]
                .iter()
                .try_fold(highest, |sum, &next| e.mul(sum, distance).and_then(|sum| e.add(sum, next)))
        };
        let (near, far) = (cubic([a + 2.0, -a - 3.0, 0.0, 1.0])?, cubic([a, -5.0 * a, 8.0 * a, -4.0 * a])?);
        let (is_near, is_far) = (e.le(distance, 1.0)?, e.lt(distance, 2.0)?);
        let outer = e.select(is_far, far, 0.0)?;
        e.select(is_near, near, outer)
    }
}

/// Cells of one axis and their weights. Both are floats, and have a last axis that counts the taps of each sum.
#[derive(Clone, Copy)]
pub(super) struct Taps {
    /// Whole numbers, which may lie outside the axis.
    pub cells: Value,
    pub weights: Value,
}

impl Taps {
    /// The cells that `filter` weighs for each of the `points`.
    pub fn around(graph: &mut Graph, points: Value, filter: Filter) -> Result<Self> {
        let one = graph.number(&Dim::ONE, graph.dtype(points))?;
        Self::stretched(graph, points, filter, &filter.radius().into(), one)
    }

    /// The same with `reach` cells on either side, and every distance multiplied by `scale`.
    pub fn stretched(graph: &mut Graph, points: Value, filter: Filter, reach: &Dim, scale: Value) -> Result<Self> {
        let (dtype, rank) = (graph.dtype(points), graph.rank(points));
        // With the taps outermost in memory, each loop runs along the many points.
        let points = graph.unsqueeze(points, 0)?;
        let (taps, behind) = (graph.ramp(&(reach * 2), 0, rank + 1, dtype)?, graph.number(&(reach - 1), dtype)?);
        let cells = graph.map(&[points, taps, behind], |e, args| {
            let (floor, offset) = (e.unary(Unary::Floor, args[0])?, e.sub(args[1], args[2])?);
            e.add(floor, offset)
        })?;
        let weights = graph.map(&[cells, points, scale], |e, args| {
            let distance = e.sub(args[0], args[1]).and_then(|offset| e.unary(Unary::Abs, offset))?;
            let distance = e.mul(distance, args[2])?;
            filter.weight(e, distance)
        })?;
        Ok(Self { cells: graph.move_axis(cells, 0, rank)?, weights: graph.move_axis(weights, 0, rank)? })
    }

    /// Without weight on the cells outside an axis of this length.
    pub fn inside(self, graph: &mut Graph, length: &Dim) -> Result<Self> {
        let last = graph.number(&(length - 1), graph.dtype(self.cells))?;
        let weights = graph.map(&[self.cells, last, self.weights], |e, args| {
            within(e, args[0], 0.0, args[1]).and_then(|inside| e.select(inside, args[2], 0.0))
        })?;
        Ok(Self { weights, ..self })
    }
}

/// Whole floats as indices into an axis of this length. Those outside move to its nearest end.
pub(super) fn nearest_indices(graph: &mut Graph, cells: Value, length: &Dim) -> Result<Value> {
    let last = graph.size(&(length - 1))?;
    graph.map(&[cells, last], |e, args| {
        let index = e.cast(args[0], DType::I64);
        // An empty axis gets -1, which fails, and not 0, which is the zero after its end.
        e.max(index, 0.0).and_then(|index| e.min(index, args[1]))
    })
}

/// Weighted sums of the pixels of images `[batch, space.., channels]`.
pub(super) struct Stencil {
    /// Positions in the batch and the space, taken as one axis. The last axis counts the taps of each sum.
    pub indices: Value,
    pub weights: Value,
    /// Whether the taps that lie outside the images read zeros, at the position after the last. A weight of zero would not hide a
    /// NaN in a real pixel.
    is_padded: bool,
}

impl Stencil {
    /// Every combination of one tap from each axis. The `i64` positions in a `batch` of so many images broadcast with the points.
    ///
    /// If `is_padded`, cells outside the image are zeros. Otherwise they move to its edge.
    pub fn new(
        graph: &mut Graph,
        (batch, images): (Value, &Dim),
        space: &[Dim],
        axes: &[Taps],
        is_padded: bool,
    ) -> Result<Self> {
        let points = graph.rank(batch);
        let spread = |graph: &mut Graph, x: Value, axis: usize| {
            let mut taps = vec![Dim::ONE; axes.len()];
            taps[axis] = graph.width(x)?;
            graph.move_axis(x, points, 0).and_then(|x| graph.split_axis(x, 0, &taps))
        };
        let batch = graph.reshape(batch, &[&vec![Dim::ONE; axes.len()], graph.shape(batch)].concat())?;
        let (mut positions, mut weights) =
            (vec![(batch, Dim::ONE)], graph.number(&Dim::ONE, graph.dtype(axes[0].weights))?);
        let mut insides = Vec::new();
        for (axis, (taps, length)) in axes.iter().zip(space).enumerate() {
            if is_padded {
                let last = graph.number(&(length - 1), graph.dtype(taps.cells))?;
                let inside = graph.map(&[taps.cells, last], |e, args| within(e, args[0], 0.0, args[1]))?;
                insides.push(spread(graph, inside, axis)?);
            }
            let indices = nearest_indices(graph, taps.cells, length)?;
            positions.push((spread(graph, indices, axis)?, length.clone()));
            let factor = spread(graph, taps.weights, axis)?;
            weights = if axis == 0 { factor } else { graph.binary(Binary::Mul, weights, factor)? };
        }
        let mut indices = flat_index(graph, positions)?;
        if is_padded {
            let past = graph.size(&(images * Dim::product(space)))?;
            indices = graph.map(&[&[indices, past], &insides[..]].concat(), |e, args| {
                let inside = args[3..].iter().try_fold(args[2], |all, &inside| e.binary(Binary::And, all, inside))?;
                e.select(inside, args[0], args[1])
            })?;
        }
        let weights = graph.broadcast(weights, graph.shape(indices).to_vec().as_slice())?;
        let mut taps_last = |x: Value| graph.merge_axes(x, 0..axes.len()).and_then(|x| graph.move_axis(x, 0, points));
        Ok(Self { indices: taps_last(indices)?, weights: taps_last(weights)?, is_padded })
    }

    /// The sums, of shape `[points.., channels]`.
    pub fn sum(&self, graph: &mut Graph, images: Value) -> Result<Value> {
        let points = graph.rank(self.indices) - 1;
        let shape = graph.shape(self.indices)[..points].to_vec();
        let pixels = graph.merge_axes(images, 0..graph.rank(images) - 1)?;
        let (indices, weights) =
            (graph.merge_axes(self.indices, 0..points)?, graph.merge_axes(self.weights, 0..points)?);
        let sums = graph.apply(Op::Resample(0), &[pixels, indices, weights])?;
        graph.split_axis(sums, 0, &shape)
    }

    /// Each tap's pixel and its weight, of shapes `[points.., taps, channels]` and `[points.., taps, 1]`.
    pub fn terms(&self, graph: &mut Graph, images: Value) -> Result<[Value; 2]> {
        let mut pixels = graph.merge_axes(images, 0..graph.rank(images) - 1)?;
        if self.is_padded {
            let zeros = graph.zeros(graph.dtype(pixels), &[Dim::ONE, graph.width(pixels)?])?;
            pixels = graph.concat(&[pixels, zeros], 0)?;
        }
        Ok([graph.gather(pixels, self.indices, 0)?, graph.unsqueeze(self.weights, graph.rank(self.weights))?])
    }
}
