//! The mask head.

use frit::{Reduce, Result, Value};

use super::{EPSILON, Network, PromptTokens, dims};

const HEAD: &str = "mask_decoder";

/// The number of groups that the pixel decoder normalizes its channels in.
const GROUPS: usize = 8;

impl Network<'_> {
    /// `[queries, height, width]`: each query's logit for each cell of the finest feature map.
    pub(super) fn masks(
        &mut self,
        levels: [Value; 3],
        memory: Value,
        prompt: PromptTokens,
        queries: Value,
    ) -> Result<Value> {
        let (width, mut side) = (self.config.width(), self.config.grid());
        let normed = self.norm(&format!("{HEAD}.prompt_cross_attn_norm"), memory)?;
        let mut map = self.attend_to_prompt(
            &format!("{HEAD}.prompt_cross_attn"),
            memory,
            normed,
            prompt,
            self.config.mask_heads,
        )?;
        for (index, finer) in [levels[1], levels[0]].into_iter().enumerate() {
            // Each coarse cell is added to the four that it covers.
            let (coarse, finer) = (
                self.g.reshape(map, dims([side, 1, side, 1, width]))?,
                self.g.reshape(finer, dims([side, 2, side, 2, width]))?,
            );
            side *= 2;
            let sum = self.g.add(finer, coarse).and_then(|sum| self.g.reshape(sum, dims([side, side, width])))?;
            let mixed = self.conv(&format!("{HEAD}.pixel_decoder.conv_layers.{index}"), sum)?;
            let normed = self.group_norm(&format!("{HEAD}.pixel_decoder.norms.{index}"), mixed, side)?;
            map = self.g.relu(normed)?;
        }
        self.stage("pixel_embed", map);

        // The pixels' projection is applied to the queries instead, which are far fewer.
        let embedded = self.perceptron(&format!("{HEAD}.mask_embedder.layers."), 0, queries, &[width; 3])?;
        let (weights, bias) = self.parameters(&format!("{HEAD}.instance_projection"), &[width, width, 1, 1], width)?;
        let projected = self.g.squeeze(weights, &[2, 3]).and_then(|weights| self.g.matmul(embedded, weights))?;
        let offsets = self.g.unsqueeze(bias, 1).and_then(|column| self.g.matmul(embedded, column))?;
        let pixels = self.flatten(map)?;
        let logits = self.g.linear(projected, pixels, Some(offsets))?;
        self.g.reshape(logits, dims([self.config.queries, side, side]))
    }

    /// Normalizes each group of a feature map's channels.
    fn group_norm(&mut self, module: &str, map: Value, side: usize) -> Result<Value> {
        let width = self.config.width();
        let (scale, shift) = self.parameters(module, &[width], width)?;
        let mean = self.group_means(map, side)?;
        let squares = self.g.sub(map, mean).and_then(|centered| self.g.mul(centered, centered))?;
        let variance = self.group_means(squares, side)?;
        let deviation = self.g.affine(variance, 1.0, EPSILON.into()).and_then(|padded| self.g.sqrt(padded))?;
        let gain = self.g.div(scale, deviation)?;
        let offset = self.g.mul(mean, gain).and_then(|scaled| self.g.sub(shift, scaled))?;
        self.g.mul(map, gain).and_then(|scaled| self.g.add(scaled, offset))
    }

    /// For each channel, the mean of its group. Columns are averaged first, as a few long sums would leave a device idle.
    fn group_means(&mut self, map: Value, side: usize) -> Result<Value> {
        let width = self.config.width();
        let columns = self.g.reduce(map, &[0], Reduce::Mean)?;
        let groups = self.g.reshape(columns, dims([side, GROUPS, width / GROUPS]))?;
        let means = self.g.reduce(groups, &[0, 2], Reduce::Mean)?;
        self.g
            .broadcast(means, dims([1, GROUPS, width / GROUPS]))
            .and_then(|means| self.g.reshape(means, dims([width])))
    }
}
