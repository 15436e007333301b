//! From pixels to three feature maps: the windowed transformer, and the neck.
//!
//! Only attention cares about the order of tokens. Where windows tile the grid exactly, the tokens therefore stay window
//! after window from the first layer to the last, and no layer moves them.

use frit::{DType, PadMode, Result, Tensor, Value, Window};

use super::{Network, dims};

const BACKBONE: &str = "vision_encoder.backbone";

/// A square of the grid whose tokens attend to each other.
#[derive(Clone, Copy)]
struct Square {
    side: usize,
    /// For each of its tokens, the cosines and the signed sines that turn a head's two halves.
    cosines: Value,
    sines: Value,
}

impl Network<'_> {
    /// Adds the input `pixel_values`, and gives the feature maps from the finest to the coarsest.
    pub fn vision(&mut self) -> Result<[Value; 3]> {
        let config = self.config;
        let (grid, window, epsilon) = (config.grid(), config.window, config.backbone_epsilon);
        let tile = if grid.is_multiple_of(window) { window } else { grid };
        let (local, global) = (self.square(window, window)?, self.square(grid, tile)?);

        let pixels = self.g.input("pixel_values", DType::F32, dims([1, 3, config.image_size, config.image_size]))?;
        let mut map = self.embed_patches(pixels)?;
        let tokens = self.tiled(map, tile)?;
        let mut x = self.norm_with(&format!("{BACKBONE}.layer_norm"), tokens, epsilon)?;
        for index in 0..config.backbone.layers {
            let (layer, is_global) = (format!("{BACKBONE}.layers.{index}"), config.global_layers.contains(&index));
            let attention = format!("{layer}.attention");
            let normed = self.norm_with(&format!("{layer}.layer_norm1"), x, epsilon)?;
            let mixed = if is_global || tile == window {
                self.attend_in_squares(&attention, normed, if is_global { global } else { local })?
            } else {
                // The padding is attended to, as in the original.
                let padded = self.untiled(normed, tile).and_then(|map| self.tiled(map, window))?;
                let mixed = self.attend_in_squares(&attention, padded, local)?;
                self.untiled(mixed, window).and_then(|map| self.flatten(map))?
            };
            let update = self.linear(&format!("{attention}.o_proj"), mixed, config.backbone.width)?;
            x = self.g.add(update, x)?;
            let normed = self.norm_with(&format!("{layer}.layer_norm2"), x, epsilon)?;
            let update = self.mlp(&layer, normed, config.backbone)?;
            x = self.g.add(update, x)?;
            map = self.untiled(x, tile)?;
            self.stage(format!("backbone.layer.{index}"), map);
        }
        self.stage("backbone", map);
        let tokens = self.flatten(map)?;
        Ok([self.neck(0, tokens)?, self.neck(1, tokens)?, self.neck(2, tokens)?])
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

    /// The cells of a map as tokens, tile after tile, with zeros where the last tiles overhang.
    fn tiled(&mut self, map: Value, tile: usize) -> Result<Value> {
        let (grid, width) = (self.config.grid(), self.width(map)?);
        let across = grid.div_ceil(tile);
        let padded =
            (0..2).try_fold(map, |map, axis| self.g.pad(map, axis, 0, across * tile - grid, PadMode::Constant(0.0)))?;
        let tiles = self.g.reshape(padded, dims([across, tile, across, tile, width]))?;
        self.g.transpose(tiles, &[0, 2, 1, 3, 4]).and_then(|tiles| self.flatten(tiles))
    }

    /// Undoes [`Network::tiled`].
    fn untiled(&mut self, tokens: Value, tile: usize) -> Result<Value> {
        let (grid, width) = (self.config.grid(), self.width(tokens)?);
        let across = grid.div_ceil(tile);
        let tiles = self.g.reshape(tokens, dims([across, across, tile, tile, width]))?;
        let map = self.g.transpose(tiles, &[0, 2, 1, 3, 4])?;
        let map = self.g.reshape(map, dims([across * tile, across * tile, width]))?;
        (0..2).try_fold(map, |map, axis| self.g.slice(map, axis, 0, grid))
    }

    /// A square whose tokens come tile after tile.
    ///
    /// The first half of a head's pairs turn with the column and the rest with the row, over one window's worth of angle.
    fn square(&mut self, side: usize, tile: usize) -> Result<Square> {
        let (config, pairs) = (self.config, self.config.backbone.head() / 2);
        let rate = |pair: usize| config.rope_theta.powf(-(pair as f64) / (pairs / 2) as f64);
        let rates: Vec<_> = (0..pairs / 2).map(|pair| rate(pair) * config.window as f64 / side as f64).collect();
        let angles = |token: usize| {
            let (outer, inner, across) = (token / (tile * tile), token % (tile * tile), side / tile);
            let place = [outer % across * tile + inner % tile, outer / across * tile + inner / tile];
            place.into_iter().flat_map(|position| rates.iter().map(move |rate| position as f64 * rate))
        };
        let signed = || {
            let halves = (0..side * side).flat_map(|token| [(token, -1.0), (token, 1.0)]);
            halves.flat_map(|(token, sign)| angles(token).map(move |angle| sign * angle))
        };
        let shape = [side * side, 1, 2, pairs];
        let cosines = self.table(&shape, signed().map(f64::cos))?;
        Ok(Square { side, cosines, sines: self.table(&shape, signed().map(f64::sin))? })
    }

    /// Attention among tokens that come square after square, up to the output projection.
    fn attend_in_squares(&mut self, module: &str, tokens: Value, square: Square) -> Result<Value> {
        let (width, heads) = (self.config.backbone.width, self.config.backbone.heads);
        let split =
            |heads: usize| [(-1).into(), square.side.pow(2).into(), heads.into(), self.config.backbone.head().into()];
        let (both, single) = (split(2 * heads), split(heads));
        let turned = self.queries_and_keys(module, tokens, square).and_then(|turned| self.g.reshape(turned, both))?;
        let values = self.linear(&format!("{module}.v_proj"), tokens, width)?;
        let mut inputs = [
            self.g.slice(turned, 2, 0, heads)?,
            self.g.slice(turned, 2, heads, heads)?,
            self.g.reshape(values, single)?,
        ];
        for input in &mut inputs {
            *input = self.g.transpose(*input, &[0, 2, 1, 3])?;
        }
        self.g.set_label(module);
        let mixed = self.g.attention(inputs[0], inputs[1], inputs[2], None)?;
        self.g.transpose(mixed, &[0, 2, 1, 3]).and_then(|rows| self.g.reshape(rows, [(-1).into(), width.into()]))
    }

    /// The heads of the queries and then those of the keys, with their rotary encoding.
    ///
    /// The checkpoint's pairs are neighbors. Putting each head's even outputs before its odd ones changes no dot product,
    /// and lets the rotation work on whole vectors.
    fn queries_and_keys(&mut self, module: &str, tokens: Value, square: Square) -> Result<Value> {
        let (width, heads, pairs) =
            (self.config.backbone.width, self.config.backbone.heads, self.config.backbone.head() / 2);
        let order = (0..width).map(|at| (at - at % (2 * pairs) + at % pairs * 2 + at / pairs % 2) as i64);
        let order = self.g.constant(Tensor::new(&[width], order.collect())?)?;
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for role in ["q", "k"] {
            let (weight, bias) = self.parameters(&format!("{module}.{role}_proj"), &[width, width], width)?;
            weights.push(self.g.gather(weight, order, 0)?);
            biases.push(self.g.gather(bias, order, 0)?);
        }
        self.g.set_label(&format!("{module}.qk_proj"));
        let (weights, bias) = (self.g.concat(&weights, 0)?, self.g.concat(&biases, 0)?);
        let projected = self.g.linear(tokens, weights, Some(bias))?;

        self.g.set_label(&format!("{module}.rotation"));
        let shape = [(-1).into(), square.side.pow(2).into(), (2 * heads).into(), 2.into(), pairs.into()];
        let halves = self.g.reshape(projected, shape)?;
        let crossed = self.g.reverse(halves, 3).and_then(|swapped| self.g.mul(swapped, square.sines))?;
        self.g.mul(halves, square.cosines).and_then(|straight| self.g.add(straight, crossed))
    }

    /// Level 0 is four times as fine as the backbone's map, level 1 twice, and level 2 the same.
    ///
    /// A transposed convolution whose stride is its size is a product that makes four tokens of one. The pointwise
    /// convolution after the last of them goes into its weights.
    fn neck(&mut self, level: usize, mut tokens: Value) -> Result<Value> {
        let module = format!("vision_encoder.neck.fpn_layers.{level}");
        let (doublings, grid, outputs) = (2 - level, self.config.grid(), self.config.width());
        let narrowest = self.config.backbone.width >> doublings;
        let (pointwise, shift) = self.parameters(&format!("{module}.proj1"), &[outputs, narrowest, 1, 1], outputs)?;
        let pointwise = self.g.squeeze(pointwise, &[2, 3])?;
        if doublings == 0 {
            tokens = self.g.linear(tokens, pointwise, Some(shift))?;
        }
        for doubling in 0..doublings {
            let (width, is_last) = (self.width(tokens)?, doubling + 1 == doublings);
            let layer = format!("{module}.scale_layers.{}", 2 * doubling);
            let (filters, mut bias) = self.parameters(&layer, &[width, width / 2, 2, 2], width / 2)?;
            let mut filters = self.g.transpose(filters, &[0, 2, 3, 1])?;
            if is_last {
                filters = self.g.linear(filters, pointwise, None)?;
                bias = self.g.linear(bias, pointwise, Some(shift))?;
            }
            let channels = self.width(bias)?;
            let (filters, bias) =
                (self.g.reshape(filters, dims([width, 4 * channels]))?, self.g.concat(&[bias; 4], 0)?);
            let fours = self.g.matmul(tokens, filters).and_then(|product| self.g.add(product, bias))?;
            let fours = if is_last { fours } else { self.g.gelu(fours)? };
            tokens = self.g.reshape(fours, [(-1).into(), channels.into()])?;
        }
        // Each doubling has added one digit to a token's row, and one to its column.
        let (first, second) = (if doublings > 0 { 2 } else { 1 }, if doublings > 1 { 2 } else { 1 });
        let digits = self.g.reshape(tokens, dims([grid, grid, first, first, second, second, outputs]))?;
        let map = self.g.transpose(digits, &[0, 2, 4, 1, 3, 5, 6])?;
        let map = self.g.reshape(map, dims([grid << doublings, grid << doublings, outputs]))?;
        self.conv(&format!("{module}.proj2"), map).map(|map| self.stage(format!("neck.{level}"), map))
    }
}
