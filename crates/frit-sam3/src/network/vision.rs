//! From pixels to three feature maps: the windowed transformer, and the neck.

use frit::{DType, PadMode, Result, Tensor, Value, Window};

use super::{Network, dims};

const BACKBONE: &str = "vision_encoder.backbone";

/// The cosines and signed sines that turn a head's two halves, for each token of a square.
#[derive(Clone, Copy)]
struct Rotation {
    side: usize,
    cosines: Value,
    sines: Value,
}

impl Network<'_> {
    /// Adds the input `pixel_values`, and gives the feature maps from the finest to the coarsest.
    pub fn vision(&mut self) -> Result<[Value; 3]> {
        let config = self.config;
        let pixels = self.g.input("pixel_values", DType::F32, dims([1, 3, config.image_size, config.image_size]))?;
        let embedded = self.embed_patches(pixels)?;
        let mut x = self.norm_with(&format!("{BACKBONE}.layer_norm"), embedded, config.backbone_epsilon)?;
        let (local, global) = (self.rotation(config.window)?, self.rotation(config.grid())?);
        for index in 0..config.backbone.layers {
            let layer = format!("{BACKBONE}.layers.{index}");
            let normed = self.norm_with(&format!("{layer}.layer_norm1"), x, config.backbone_epsilon)?;
            let rotation = if config.global_layers.contains(&index) { global } else { local };
            let mixed = self.attend_in_windows(&format!("{layer}.attention"), normed, rotation)?;
            let update = self.linear(&format!("{layer}.attention.o_proj"), mixed, config.backbone.width)?;
            x = self.g.add(update, x)?;
            let normed = self.norm_with(&format!("{layer}.layer_norm2"), x, config.backbone_epsilon)?;
            let update = self.mlp(&layer, normed, config.backbone)?;
            x = self.g.add(update, x)?;
            self.stage(format!("backbone.layer.{index}"), x);
        }
        self.stage("backbone", x);
        Ok([self.neck(0, x)?, self.neck(1, x)?, self.neck(2, x)?])
    }

    fn embed_patches(&mut self, pixels: Value) -> Result<Value> {
        let (width, patch, side, table) =
            (self.config.backbone.width, self.config.patch, self.config.grid(), self.config.table);
        let filters = self
            .weight(&format!("{BACKBONE}.embeddings.patch_embeddings.projection.weight"), &[width, 3, patch, patch])?;
        let planes = self.g.conv(pixels, filters, None, &Window::default().with_strides(&[patch; 2]))?;
        let patches = self.g.squeeze(planes, &[0]).and_then(|planes| self.g.transpose(planes, &[1, 2, 0]))?;
        // The table of positions is tiled over the grid, and never interpolated.
        let positions =
            self.weight(&format!("{BACKBONE}.embeddings.position_embeddings"), &[1, table * table, width])?;
        let tiled = (0..side * side).map(|cell| (cell / side % table * table + cell % side % table) as i64);
        let tiled = self.g.constant(Tensor::new(&[side, side], tiled.collect())?)?;
        let positions = self.g.squeeze(positions, &[0]).and_then(|positions| self.g.gather(positions, tiled, 0))?;
        self.g.add(patches, positions).map(|sum| self.stage("backbone.embeddings", sum))
    }

    /// The first half of a head's pairs turn with the column and the rest with the row, over one window's worth of angle.
    fn rotation(&mut self, side: usize) -> Result<Rotation> {
        let (config, pairs) = (self.config, self.config.backbone.width / self.config.backbone.heads / 2);
        let angle = |token: usize, pair: usize| {
            let position = if pair < pairs / 2 { token % side } else { token / side } as f64;
            let rate = config.rope_theta.powf(-((pair % (pairs / 2)) as f64) / (pairs / 2) as f64);
            position * config.window as f64 / side as f64 * rate
        };
        let angles = || (0..side * side * 2 * pairs).map(|at| (angle(at / (2 * pairs), at % pairs), at / pairs % 2));
        let shape = [side * side, 1, 2, pairs];
        let cosines = self.table(&shape, angles().map(|(angle, _)| angle.cos()))?;
        let sines = self.table(&shape, angles().map(|(angle, half)| angle.sin() * [-1.0, 1.0][half]))?;
        Ok(Rotation { side, cosines, sines })
    }

    /// Attention inside squares of the map, up to the output projection. Padding is attended to, as in the original.
    fn attend_in_windows(&mut self, module: &str, map: Value, rotation: Rotation) -> Result<Value> {
        let (width, heads, grid, side) =
            (self.config.backbone.width, self.config.backbone.heads, self.config.grid(), rotation.side);
        let across = grid.div_ceil(side);
        let padded =
            (0..2).try_fold(map, |map, axis| self.g.pad(map, axis, 0, across * side - grid, PadMode::Constant(0.0)))?;
        let tiles = self.g.reshape(padded, dims([across, side, across, side, width]))?;
        let tokens = self.g.transpose(tiles, &[0, 2, 1, 3, 4]).and_then(|tiles| self.flatten(tiles))?;

        let split = dims([across * across, side * side, heads, width / heads]);
        let mut inputs =
            [self.rotated(module, "q", tokens, rotation)?, self.rotated(module, "k", tokens, rotation)?, tokens];
        inputs[2] = self.linear(&format!("{module}.v_proj"), tokens, width)?;
        for input in &mut inputs {
            *input = self.g.reshape(*input, &split).and_then(|split| self.g.transpose(split, &[0, 2, 1, 3]))?;
        }
        self.g.set_label(module);
        let mixed = self.g.attention(inputs[0], inputs[1], inputs[2], None)?;

        let tiles = self
            .g
            .transpose(mixed, &[0, 2, 1, 3])
            .and_then(|rows| self.g.reshape(rows, dims([across, across, side, side, width])))?;
        let map = self.g.transpose(tiles, &[0, 2, 1, 3, 4])?;
        let map = self.g.reshape(map, dims([across * side, across * side, width]))?;
        (0..2).try_fold(map, |map, axis| self.g.slice(map, axis, 0, grid))
    }

    /// A projection with its rotary encoding.
    ///
    /// The checkpoint's pairs are neighbours. Putting each head's even outputs before its odd ones changes no dot product,
    /// and lets the rotation work on whole vectors.
    fn rotated(&mut self, module: &str, role: &str, tokens: Value, rotation: Rotation) -> Result<Value> {
        let (width, heads) = (self.config.backbone.width, self.config.backbone.heads);
        let pairs = width / heads / 2;
        let (weights, bias) = self.parameters(&format!("{module}.{role}_proj"), &[width, width], width)?;
        let order = (0..width).map(|at| (at - at % (2 * pairs) + at % pairs * 2 + at / pairs % 2) as i64);
        let order = self.g.constant(Tensor::new(&[width], order.collect())?)?;
        let (weights, bias) = (self.g.gather(weights, order, 0)?, self.g.gather(bias, order, 0)?);
        let projected = self.g.linear(tokens, weights, Some(bias))?;
        let halves = self
            .g
            .reshape(projected, [(-1).into(), rotation.side.pow(2).into(), heads.into(), 2.into(), pairs.into()])?;
        let crossed = self.g.reverse(halves, 3).and_then(|swapped| self.g.mul(swapped, rotation.sines))?;
        self.g.mul(halves, rotation.cosines).and_then(|straight| self.g.add(straight, crossed))
    }

    /// Level 0 is four times as fine as the backbone's map, level 1 twice, and level 2 the same.
    fn neck(&mut self, level: usize, mut map: Value) -> Result<Value> {
        let module = format!("vision_encoder.neck.fpn_layers.{level}");
        for doubling in 0..2 - level {
            map = if doubling > 0 { self.g.gelu(map)? } else { map };
            let width = self.width(map)?;
            let (filters, bias) = self.parameters(
                &format!("{module}.scale_layers.{}", 2 * doubling),
                &[width, width / 2, 2, 2],
                width / 2,
            )?;
            map = self.planar(map, |g, planes| {
                g.conv_transpose(planes, filters, Some(bias), &Window::default().with_strides(&[2, 2]))
            })?;
        }
        let map = self.conv(&format!("{module}.proj1"), map, self.config.width(), 1)?;
        self.conv(&format!("{module}.proj2"), map, self.config.width(), 3)
            .map(|map| self.stage(format!("neck.{level}"), map))
    }
}
