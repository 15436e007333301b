//! The queries, which refine a box each, and their scores.

use std::f64::consts::LN_2;

use frit::{PadMode, Reduce, Result, Value};

use super::{Network, PromptTokens, dims};

const DECODER: &str = "detr_decoder";

pub struct Decoded {
    /// `[queries, width]`, normalized.
    pub queries: Value,
    /// `[queries, 4]`, as fractions of the image.
    pub corners: Value,
    /// `[1, 1]`: the logit that the concept is in the image at all.
    pub presence: Value,
}

impl Network<'_> {
    pub(super) fn decoder(&mut self, memory: Value, prompt: PromptTokens) -> Result<Decoded> {
        let (stack, count, width) = (self.config.decoder, self.config.queries, self.config.width());
        let keys = self.grid_positions().and_then(|positions| self.g.add(memory, positions))?;
        let mut queries = self.weight(&format!("{DECODER}.query_embed.weight"), &[count, width])?;
        let mut boxes = self
            .weight(&format!("{DECODER}.reference_points.weight"), &[count, 4])
            .and_then(|raw| self.g.sigmoid(raw))?;
        // Row 0 is the presence token, which has no position and no bias.
        let mut x = self
            .weight(&format!("{DECODER}.presence_token.weight"), &[1, width])
            .and_then(|first| self.g.concat(&[first, queries], 0))?;
        for index in 0..stack.layers {
            let layer = format!("{DECODER}.layers.{index}");
            let encoded = self.sines(boxes, &[1, 0, 2, 3])?;
            let positions = self.perceptron(&format!("{DECODER}.ref_point_head.layer"), 1, encoded, &[width, width])?;
            let (positions, bias) = (self.g.pad(positions, 0, 1, 0, PadMode::Constant(0.0))?, self.box_bias(boxes)?);

            let placed = self.g.add(x, positions)?;
            x = self.attend(&format!("{layer}.self_attn"), x, [placed, placed, x], stack.heads, None)?;
            x = self.norm(&format!("{layer}.self_attn_layer_norm"), x)?;
            let placed = self.g.add(x, positions)?;
            x = self.attend_to_prompt(&format!("{layer}.text_cross_attn"), x, placed, prompt, stack.heads)?;
            x = self.norm(&format!("{layer}.text_cross_attn_layer_norm"), x)?;
            let placed = self.g.add(x, positions)?;
            x =
                self.attend(&format!("{layer}.vision_cross_attn"), x, [placed, keys, memory], stack.heads, Some(bias))?;
            x = self.norm(&format!("{layer}.vision_cross_attn_layer_norm"), x)?;
            x = self.mlp(&layer, x, stack).and_then(|update| self.g.add(update, x))?;
            x = self.norm(&format!("{layer}.mlp_layer_norm"), x)?;

            queries = self
                .g
                .slice(x, 0, 1, count)
                .and_then(|rows| self.norm(&format!("{DECODER}.output_layer_norm"), rows))?;
            self.stage("decoder", queries);
            self.stage("decoder_boxes", boxes);
            let offsets = self.perceptron(&format!("{DECODER}.box_head.layer"), 1, queries, &[width, width, 4])?;
            boxes = self
                .logit(boxes)
                .and_then(|logits| self.g.add(offsets, logits))
                .and_then(|moved| self.g.sigmoid(moved))?;
        }
        let first =
            self.g.slice(x, 0, 0, 1).and_then(|row| self.norm(&format!("{DECODER}.presence_layer_norm"), row))?;
        let presence = self.perceptron(&format!("{DECODER}.presence_head.layer"), 1, first, &[width, width, 1])?;
        Ok(Decoded { queries, corners: self.corners(boxes)?, presence: self.g.clamp(presence, -10.0, 10.0)? })
    }

    /// The inverse of the sigmoid, kept finite.
    fn logit(&mut self, x: Value) -> Result<Value> {
        let rest = self.g.affine(x, -1.0, 1.0)?;
        let (x, rest) = (self.g.clamp(x, 1e-3, 1.0)?, self.g.clamp(rest, 1e-3, 1.0)?);
        self.g.div(x, rest).and_then(|odds| self.g.log(odds))
    }

    /// `[heads, 1 + queries, cells]`: how each head favors a cell, by its distances from the edges of a query's box.
    fn box_bias(&mut self, boxes: Value) -> Result<Value> {
        let (side, count, heads) = (self.config.grid(), self.config.queries, self.config.decoder.heads);
        let corners = self.corners(boxes).and_then(|corners| self.g.reshape(corners, dims([count, 1, 2, 2])))?;
        let lines = self.table(&[side, 1], (0..side).map(|line| line as f64 / side as f64))?;
        let mut along = |coordinate: usize, name: &str| {
            let edges = self.g.slice(corners, 3, coordinate, 1).and_then(|edges| self.g.squeeze(edges, &[3]))?;
            let distances = self.g.sub(lines, edges)?;
            let sizes = self.g.abs(distances).and_then(|sizes| self.g.affine(sizes, 8.0, 1.0))?;
            let logs = self.g.log(sizes).and_then(|logs| self.g.affine(logs, 1.0 / (3.0 * LN_2), 0.0))?;
            let signed = self.g.sign(distances).and_then(|signs| self.g.mul(signs, logs))?;
            let bias = self.perceptron(
                &format!("{DECODER}.box_rpb_embed_{name}.layer"),
                1,
                signed,
                &[self.config.width(), heads],
            )?;
            self.g.transpose(bias, &[2, 0, 1]).and_then(|bias| self.g.pad(bias, 1, 1, 0, PadMode::Constant(0.0)))
        };
        let (columns, rows) = (along(0, "x")?, along(1, "y")?);
        let (columns, rows) = (self.g.unsqueeze(columns, 2)?, self.g.unsqueeze(rows, 3)?);
        self.g.add(rows, columns).and_then(|sum| self.g.reshape(sum, dims([heads, 1 + count, side * side])))
    }

    /// `[queries]`: the logit that each query has found the prompt's concept.
    pub(super) fn scores(&mut self, queries: Value, prompt: PromptTokens) -> Result<Value> {
        const SCORING: &str = "dot_product_scoring";
        let width = self.config.width();
        let update = self.perceptron(
            &format!("{SCORING}.text_mlp.layer"),
            1,
            prompt.tokens,
            &[self.config.decoder.hidden, width],
        )?;
        let tokens = self
            .g
            .add(update, prompt.tokens)
            .and_then(|sum| self.norm(&format!("{SCORING}.text_mlp_out_norm"), sum))?;
        let valid = prompt.valid;
        let count =
            self.g.reduce(valid, &[0], Reduce::Sum).and_then(|count| self.g.clamp(count, 1.0, f64::INFINITY))?;
        let mean = self.g.matmul(valid, tokens).and_then(|sum| self.g.div(sum, count))?;
        let concept = self.linear(&format!("{SCORING}.text_proj"), mean, width)?;
        let products = self
            .linear(&format!("{SCORING}.query_proj"), queries, width)
            .and_then(|queries| self.g.matmul(queries, concept))?;
        self.g.affine(products, (width as f64).sqrt().recip(), 0.0).and_then(|logits| self.g.clamp(logits, -12.0, 12.0))
    }
}
