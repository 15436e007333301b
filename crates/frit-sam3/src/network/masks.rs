//! The mask head.

use frit::{Result, Value};

use super::{EPSILON, Network, PromptTokens, dims};

const HEAD: &str = "mask_decoder";

/// The number of groups that the pixel decoder normalises its channels in.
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
            let mixed = self.conv(&format!("{HEAD}.pixel_decoder.conv_layers.{index}"), sum, width, 3)?;
            let groups = self.g.reshape(mixed, dims([side * side, GROUPS, width / GROUPS]))?;
            let (scale, shift) = self.parameters(&format!("{HEAD}.pixel_decoder.norms.{index}"), &[width], width)?;
            let unit = self
                .g
                .normalize(groups, &[0, 2], EPSILON)
                .and_then(|unit| self.g.reshape(unit, dims([side, side, width])))?;
            map = self
                .g
                .mul(unit, scale)
                .and_then(|scaled| self.g.add(scaled, shift))
                .and_then(|shifted| self.g.relu(shifted))?;
        }
        self.stage("pixel_embed", map);
        let pixels =
            self.conv(&format!("{HEAD}.instance_projection"), map, width, 1).and_then(|map| self.flatten(map))?;
        let embedded = self.perceptron(&format!("{HEAD}.mask_embedder.layers."), 0, queries, &[width; 3])?;
        let logits = self.g.linear(embedded, pixels, None)?;
        self.g.reshape(logits, dims([self.config.queries, side, side]))
    }
}
