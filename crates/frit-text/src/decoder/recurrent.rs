//! The blocks that keep a state of fixed size for each sequence, in place of a KV cache.

use frit::{DType, Dim, Operator, Reduce, Result, Tensor, Value};

use super::batch::Recurrence;
use super::config::DeltaNet;
use super::network::Network;
use super::quantization::Role;
use super::weights::Names;

impl Network<'_> {
    fn recurrence(&self) -> Result<(Recurrence, usize)> {
        self.batch.recurrence.zip(self.config.taps).ok_or_else(|| error!(Internal, "a recurrent layer has no taps"))
    }

    /// A depthwise convolution over each token and those before it.
    fn causal_convolution(&mut self, x: Value, names: Names<'_>) -> Result<Value> {
        let ((Recurrence { history, carry, .. }, taps), channels) = (self.recurrence()?, self.width(x)?);
        let filters = self.g.constant(self.weights.vector(names, channels * taps)?.reshape(&[channels, taps])?)?;
        let (state, name) = self.batch.recall(self.g, DType::F32, &[taps - 1, channels], false)?;
        let earlier = self.g.reshape(state, [self.g.length(state, 0)? * (taps - 1), channels.into()])?;
        let rows = self.g.concat(&[earlier, x], 0)?;
        let next = self.g.gather(rows, carry, 0)?;
        self.batch.keep(self.g, &name, next)?;
        let (windows, filters) = (self.g.gather(rows, history, 0)?, self.g.transpose(filters, &[1, 0])?);
        let sums = self.g.mul(windows, filters).and_then(|terms| self.g.reduce(terms, &[1], Reduce::Sum))?;
        let sums = self.g.squeeze(sums, &[1])?;
        let Some(bias) = self.weights.bias(names, channels)? else { return Ok(sums) };
        self.g.constant(bias).and_then(|bias| self.g.add(sums, bias))
    }

    /// LFM2's block: a convolution with a gate on either side.
    pub(super) fn short_convolution(&mut self, x: Value) -> Result<Value> {
        let width = self.config.width;
        let [before, after, x] = self.fused_linear(x, &["shortconv.in_proj", "conv.in_proj"], Some([width; 3]))?;
        let mixed = self.g.mul(before, x).and_then(|x| self.causal_convolution(x, &["shortconv.conv", "conv.conv"]))?;
        let gated = self.g.mul(after, mixed)?;
        self.linear(gated, &["shortconv.out_proj", "conv.out_proj"], Some(width))
    }

    pub(super) fn delta_net(&mut self, x: Value, settings: DeltaNet) -> Result<Value> {
        let DeltaNet { key_heads, value_heads, key_width, value_width } = settings;
        ensure!(
            value_heads % key_heads == 0 && value_width > 0,
            Invalid,
            "{value_heads} heads can't share {key_heads} heads of keys"
        );
        let [key_size, value_size] = [key_heads * key_width, value_heads * value_width];
        let all = self.linear(x, &["attn_qkv", "linear_attn.in_proj_qkv"], Some(2 * key_size + value_size))?;
        let all =
            self.causal_convolution(all, &["ssm_conv1d", "linear_attn.conv1d"]).and_then(|all| self.g.silu(all))?;
        // Keys have the length 1, and queries that of the usual scale.
        let (unit, mut heads) = ((key_width as f32).sqrt().recip(), Vec::new());
        for (start, gain) in [(0, unit * unit), (key_size, unit)] {
            let part = self.g.slice(all, 1, start, key_size).and_then(|part| self.split(part, key_heads))?;
            heads.push(self.plain_norm(part, gain, 1e-6 / key_width as f32)?);
        }
        let values = self.g.slice(all, 1, 2 * key_size, value_size).and_then(|part| self.split(part, value_heads))?;

        let rates = self.linear_as(Role::Exact, x, &["ssm_beta", "linear_attn.in_proj_b"], Some(value_heads))?;
        let rates = self.g.sigmoid(rates)?;
        let steps = self.linear_as(Role::Exact, x, &["ssm_alpha", "linear_attn.in_proj_a"], Some(value_heads))?;
        let steps = self
            .vector(&["ssm_dt.bias", "linear_attn.dt_bias"], value_heads)
            .and_then(|bias| self.g.add(steps, bias))?;
        let mut slopes = self.vector(&["ssm_a", "linear_attn.A_log"], value_heads)?;
        if !self.weights.is_gguf() {
            slopes = self.g.exp(slopes).and_then(|slopes| self.g.neg(slopes))?;
        }
        let decays = self.g.softplus(steps).and_then(|steps| self.g.mul(steps, slopes)).and_then(|x| self.g.exp(x))?;

        let (state, name) = self.batch.recall(self.g, DType::F32, &[value_heads, key_width, value_width], false)?;
        let is_tiled = self.weights.is_gguf();
        let rule = Operator::new("gated delta rule", move |inputs| delta_rule(settings, is_tiled, inputs));
        let rule = [values, state].into_iter().try_fold(rule, |rule, like| {
            self.g.shape(like).map(|shape: Vec<Dim>| rule.with_output(DType::F32, shape))
        })?;
        let (seats, positions) = (self.recurrence()?.0.seats, self.batch.positions);
        let results = self.g.custom(&rule, &[heads[0], heads[1], values, decays, rates, seats, positions, state])?;
        self.batch.keep(self.g, &name, results[1])?;

        let gain = self.vector(&["ssm_norm", "linear_attn.norm"], value_width)?;
        let mixed = self.g.rms_norm(results[0], gain, self.config.epsilon).and_then(|mixed| self.join(mixed))?;
        let gates = self.linear(x, &["attn_gate", "linear_attn.in_proj_z"], Some(value_size))?;
        let gated = self.g.silu(gates).and_then(|gates| self.g.mul(mixed, gates))?;
        self.linear(gated, &["ssm_out", "linear_attn.out_proj"], Some(self.config.width))
    }
}

/// For each token in turn, a head's memory decays, learns the token's value under its key, and answers its query.
///
/// The heads of values that share a head of keys are neighbors, unless they are tiled as GGUF has them.
fn delta_rule(settings: DeltaNet, is_tiled: bool, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let DeltaNet { key_heads, value_heads, key_width, value_width } = settings;
    let floats = inputs[..5].iter().map(Tensor::values::<f32>).collect::<Result<Vec<_>>>()?;
    let [queries, keys, values, decays, rates] = [0, 1, 2, 3, 4].map(|at| &*floats[at]);
    let (seats, positions) = (inputs[5].values::<i32>()?, inputs[6].values::<i32>()?);
    let (mut state, mut results) = (inputs[7].values::<f32>()?.into_owned(), vec![0.0; values.len()]);
    let mut errors = vec![0.0; value_width];
    for (at, result) in results.chunks_exact_mut(value_width).enumerate() {
        let (token, head, size) = (at / value_heads, at % value_heads, key_width * value_width);
        let key_head = if is_tiled { head % key_heads } else { head * key_heads / value_heads };
        let [query, key] = [queries, keys].map(|all| &all[(token * key_heads + key_head) * key_width..][..key_width]);
        let memory = &mut state[(seats[token] as usize * value_heads + head) * size..][..size];
        if positions[token] == 0 {
            memory.fill(0.0);
        }
        errors.copy_from_slice(&values[at * value_width..][..value_width]);
        for (row, key) in memory.chunks_exact_mut(value_width).zip(key) {
            for (held, error) in row.iter_mut().zip(&mut errors) {
                *held *= decays[at];
                *error -= *held * key;
            }
        }
        for ((row, key), query) in memory.chunks_exact_mut(value_width).zip(key).zip(query) {
            for ((held, error), result) in row.iter_mut().zip(&errors).zip(&mut *result) {
                *held += key * rates[at] * error;
                *result += *held * query;
            }
        }
    }
    Ok(vec![Tensor::new(inputs[2].shape(), results)?, Tensor::new(inputs[7].shape(), state)?])
}
