//! The encoders of the text, of boxes, and of the image in the light of the prompt.

use frit::{DType, Dim, Result, Value};

use super::{Network, PromptTokens, dims};

const GEOMETRY: &str = "geometry_encoder";

impl Network<'_> {
    /// CLIP's text model on a vector of ids. Attention is causal, so padding at the end changes no valid token.
    pub fn text(&mut self, ids: Value, valid: Option<Value>) -> Result<Value> {
        const MODEL: &str = "text_encoder.text_model";
        let (config, stack, length) = (self.config, self.config.text, self.g.length(ids, 0)?);
        let words =
            self.weight(&format!("{MODEL}.embeddings.token_embedding.weight"), &[config.vocabulary, stack.width])?;
        let words = self.g.gather(words, ids, 0)?;
        let places =
            self.weight(&format!("{MODEL}.embeddings.position_embedding.weight"), &[config.context, stack.width])?;
        let mut x = self.g.slice(places, 0, 0, &length).and_then(|places| self.g.add(words, places))?;

        let keys = self.g.iota(length)?;
        let seen = self.g.unsqueeze(keys, 1).and_then(|queries| self.g.less_equal(keys, queries))?;
        let seen = self.g.cast(seen, DType::F32)?;
        let bias = valid.map_or(Ok(seen), |valid| self.g.mul(seen, valid)).and_then(|seen| self.g.log(seen))?;
        for index in 0..stack.layers {
            let layer = format!("{MODEL}.encoder.layers.{index}");
            let normed = self.norm_with(&format!("{layer}.layer_norm1"), x, config.text_epsilon)?;
            let mixed = self.mix(&format!("{layer}.self_attn"), [normed; 3], stack.heads, Some(bias))?;
            x = self
                .linear(&format!("{layer}.self_attn.out_proj"), mixed, stack.width)
                .and_then(|update| self.g.add(update, x))?;
            let normed = self.norm_with(&format!("{layer}.layer_norm2"), x, config.text_epsilon)?;
            x = self.mlp(&layer, normed, stack).and_then(|update| self.g.add(update, x))?;
        }
        let hidden = self.norm_with(&format!("{MODEL}.final_layer_norm"), x, config.text_epsilon)?;
        self.stage("text_hidden", hidden);
        self.linear("text_projection", hidden, config.width()).map(|features| self.stage("text_features", features))
    }

    /// Adds the inputs that describe some boxes, and gives a token for each.
    ///
    /// `box_rows` and `box_columns` are the two factors of each box's RoIAlign, which is separable.
    pub fn box_tokens(&mut self, map: Value) -> Result<Value> {
        let (width, side, bins, count) =
            (self.config.width(), self.config.grid(), self.config.roi_size, Dim::from("boxes"));
        let boxes = self.g.input("boxes", DType::F32, [count.clone(), 4.into()])?;
        let labels = self.g.input("box_labels", DType::I64, [count.clone()])?;
        let factor = [count.clone(), bins.into(), side.into()];
        let (rows, columns) =
            (self.g.input("box_rows", DType::F32, &factor)?, self.g.input("box_columns", DType::F32, &factor)?);

        let normed = self.norm(&format!("{GEOMETRY}.vision_layer_norm"), map)?;
        let bands = self.g.reshape(normed, dims([side, side * width])).and_then(|lines| self.g.matmul(rows, lines))?;
        let bands = self.g.reshape(bands, [count.clone(), bins.into(), side.into(), width.into()])?;
        let cells = self.g.unsqueeze(columns, 1).and_then(|columns| self.g.matmul(columns, bands))?;
        let cells = self.g.reshape(cells, [count, (bins * bins * width).into()])?;
        let (filters, bias) =
            self.parameters(&format!("{GEOMETRY}.boxes_pool_project"), &[width, width, bins, bins], width)?;
        let filters = self
            .g
            .transpose(filters, &[0, 2, 3, 1])
            .and_then(|filters| self.g.reshape(filters, dims([width, bins * bins * width])))?;
        let pooled = self.g.linear(cells, filters, Some(bias))?;

        let place = [self.sines(boxes, &[1, 0])?, self.g.slice(boxes, 1, 3, 1)?, self.g.slice(boxes, 1, 2, 1)?];
        let place = self.g.concat(&place, 1)?;
        let terms = [
            self.linear(&format!("{GEOMETRY}.boxes_direct_project"), boxes, width)?,
            self.linear(&format!("{GEOMETRY}.boxes_pos_enc_project"), place, width)?,
            self.weight(&format!("{GEOMETRY}.label_embed.weight"), &[2, width])
                .and_then(|table| self.g.gather(table, labels, 0))?,
        ];
        terms.into_iter().try_fold(pooled, |sum, term| self.g.add(sum, term))
    }

    /// The tokens of any boxes and one more after them, once they have looked at the image.
    pub fn geometry(&mut self, map: Value, boxes: Option<Value>) -> Result<Value> {
        let (stack, image, positions) = (self.config.geometry, self.flatten(map)?, self.grid_positions()?);
        let keys = self.g.add(image, positions)?;
        let summary = self.weight(&format!("{GEOMETRY}.cls_embed.weight"), &[1, stack.width])?;
        let tokens = boxes.map_or(Ok(summary), |boxes| self.g.concat(&[boxes, summary], 0))?;
        let projected = self.linear(&format!("{GEOMETRY}.final_proj"), tokens, stack.width)?;
        let mut x = self.norm(&format!("{GEOMETRY}.prompt_layer_norm"), projected)?;
        for index in 0..stack.layers {
            let layer = format!("{GEOMETRY}.layers.{index}");
            let normed = self.norm(&format!("{layer}.layer_norm1"), x)?;
            x = self.attend(&format!("{layer}.self_attn"), x, [normed; 3], stack.heads, None)?;
            let normed = self.norm(&format!("{layer}.layer_norm2"), x)?;
            x = self.attend(&format!("{layer}.cross_attn"), x, [normed, keys, image], stack.heads, None)?;
            let normed = self.norm(&format!("{layer}.layer_norm3"), x)?;
            x = self.mlp(&layer, normed, stack).and_then(|update| self.g.add(update, x))?;
        }
        self.norm(&format!("{GEOMETRY}.output_layer_norm"), x).map(|tokens| self.stage("geometry", tokens))
    }

    /// The image's tokens, once they have looked at each other and at the prompt.
    pub fn image_encoder(&mut self, map: Value, prompt: PromptTokens) -> Result<Value> {
        let (stack, positions) = (self.config.encoder, self.grid_positions()?);
        let mut x = self.flatten(map)?;
        for index in 0..stack.layers {
            let layer = format!("detr_encoder.layers.{index}");
            let normed = self.norm(&format!("{layer}.layer_norm1"), x)?;
            let placed = self.g.add(normed, positions)?;
            x = self.attend(&format!("{layer}.self_attn"), x, [placed, placed, normed], stack.heads, None)?;
            let normed = self.norm(&format!("{layer}.layer_norm2"), x)?;
            x = self.attend_to_prompt(&format!("{layer}.cross_attn"), x, normed, prompt, stack.heads)?;
            let normed = self.norm(&format!("{layer}.layer_norm3"), x)?;
            x = self.mlp(&layer, normed, stack).and_then(|update| self.g.add(update, x))?;
        }
        Ok(self.stage("encoder", x))
    }
}
