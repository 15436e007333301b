//! Sine encodings of positions, and forms of boxes.

use std::f64::consts::TAU;

use frit::{Result, Value};

use super::Network;

impl Network<'_> {
    /// For each row of `coordinates [n, k]`, the encodings of the chosen columns side by side, each half the model's width.
    pub(super) fn sines(&mut self, coordinates: Value, columns: &[usize]) -> Result<Value> {
        let pairs = self.config.width() / 4;
        let rates = self.table(&[pairs, 1], (0..pairs).map(|pair| TAU / 1e4f64.powf(pair as f64 / pairs as f64)))?;
        let chosen: Vec<_> =
            columns.iter().map(|&column| self.g.slice(coordinates, 1, column, 1)).collect::<Result<_>>()?;
        let (chosen, rows) = (self.g.concat(&chosen, 1)?, self.g.length(coordinates, 0)?);
        let chosen = self.g.reshape(chosen, [rows.clone(), columns.len().into(), 1.into(), 1.into()])?;
        let angles = self.g.mul(chosen, rates)?;
        let waves = [self.g.sin(angles)?, self.g.cos(angles)?];
        let interleaved = self.g.concat(&waves, -1)?;
        self.g.reshape(interleaved, [rows, (columns.len() * 2 * pairs).into()])
    }

    /// The encoding of each cell of the coarsest feature map: its row, then its column.
    pub(super) fn grid_positions(&mut self) -> Result<Value> {
        let side = self.config.grid();
        let scaled = |index: usize| (index + 1) as f64 / (side as f64 + 1e-6);
        let cells = (0..side * side).flat_map(|cell| [scaled(cell / side), scaled(cell % side)]);
        let cells = self.table(&[side * side, 2], cells)?;
        self.sines(cells, &[0, 1])
    }

    /// From centers and sizes to `(x1, y1, x2, y2)`.
    pub(super) fn corners(&mut self, boxes: Value) -> Result<Value> {
        let (centers, sizes) = (self.g.slice(boxes, 1, 0, 2)?, self.g.slice(boxes, 1, 2, 2)?);
        let halves = self.g.affine(sizes, 0.5, 0.0)?;
        let ends = [self.g.sub(centers, halves)?, self.g.add(centers, halves)?];
        self.g.concat(&ends, 1)
    }
}
