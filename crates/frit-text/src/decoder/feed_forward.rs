//! A decoder's feed-forward block, dense or a mixture of experts.

use frit::decoder::Matrix;
use frit::{DType, Reduce, Result, Value};

use super::config::Family;
use super::network::Network;
use super::quantization::Role;
use super::weights::Names;

const NORM: Names<'_> = &["ffn_norm", "pre_feedforward_layernorm", "post_attention_layernorm", "post_attention_norm"];
const GATE: Names<'_> = &["ffn_gate", "mlp.gate_proj", "feed_forward.w1"];
const ROUTER: Names<'_> = &["ffn_gate_inp", "mlp.gate", "router.proj"];
const FUSED_EXPERTS: Names<'_> = &["ffn_gate_up_exps", "mlp.experts.gate_up_proj", "experts.gate_up_proj"];

impl Network<'_> {
    /// What the block adds to `x`.
    pub(super) fn feed_forward(&mut self, x: Value) -> Result<Value> {
        let normalized = self.norm(x, NORM)?;
        match (self.weights.has(ROUTER), self.config.family) {
            (false, _) => self.dense(normalized),
            // Gemma 4 has its experts beside a dense block.
            (true, Family::Gemma4) => {
                let dense = self
                    .dense(normalized)
                    .and_then(|y| self.norm(y, &["post_ffw_norm_1", "post_feedforward_layernorm_1"]))?;
                let routed = self.plain_norm(x, (self.config.width as f32).sqrt().recip(), self.config.epsilon)?;
                let routed = self
                    .vector(&["ffn_gate_inp.scale", "router.scale"], self.config.width)
                    .and_then(|gain| self.g.mul(routed, gain))?;
                let input = self.norm(x, &["pre_ffw_norm_2", "pre_feedforward_layernorm_2"])?;
                let sparse = self
                    .mixture(input, routed)
                    .and_then(|y| self.norm(y, &["post_ffw_norm_2", "post_feedforward_layernorm_2"]))?;
                self.g.add(dense, sparse)
            }
            (true, _) => self.mixture(normalized, normalized),
        }
    }

    fn gated(&mut self, [gate, up]: [Value; 2]) -> Result<Value> {
        self.config.activation.apply(self.g, gate).and_then(|gate| self.g.mul(gate, up))
    }

    fn dense(&mut self, x: Value) -> Result<Value> {
        let halves = if self.config.family == Family::Phi3 {
            self.fused_linear(x, &["ffn_up", "mlp.gate_up_proj"], None)?
        } else {
            let gate = self.linear(x, GATE, None)?;
            [gate, self.linear(x, &["ffn_up", "mlp.up_proj", "feed_forward.w3"], Some(self.width(gate)?))?]
        };
        let hidden = self.gated(halves)?;
        self.linear_as(
            Role::Sensitive,
            hidden,
            &["ffn_down", "mlp.down_proj", "feed_forward.w2"],
            Some(self.config.width),
        )
    }

    /// The router reads `routed`, and the experts that it picks read `x`.
    fn mixture(&mut self, x: Value, routed: Value) -> Result<Value> {
        let routing =
            self.config.routing.ok_or_else(|| error!(Invalid, "the model has a router, and no settings for one"))?;
        let scores = self.linear_as(Role::Exact, routed, ROUTER, None)?;
        let (count, chosen, width) = (self.width(scores)?, routing.chosen, self.config.width);
        ensure!(chosen <= count, Invalid, "a router can't pick {chosen} of {count} experts");
        let (shares, picks) = (self.g.softmax(scores, 1)?, self.g.top_k_indices(scores, 1, chosen)?);
        let mut shares = self.g.gather_elements(shares, picks, 1)?;
        if routing.normalizes {
            shares = self.g.reduce(shares, &[1], Reduce::Sum).and_then(|sum| self.g.div(shares, sum))?;
        }
        if self.config.family == Family::Gemma4 {
            let gains = self.vector(&["ffn_down_exps.scale", "router.per_expert_scale"], count)?;
            shares = self.g.gather(gains, picks, 0).and_then(|gains| self.g.mul(shares, gains))?;
        }

        // Each token has a row for each of its experts.
        let tokens = self.g.length(x, 0)?;
        let (by_token, rows) = ([tokens.clone(), chosen.into(), width.into()], tokens * chosen);
        let x = self.g.unsqueeze(x, 1).and_then(|x| self.g.broadcast(x, &by_token))?;
        let x = self.g.reshape(x, [rows.clone(), width.into()])?;
        let picks = self.g.cast(picks, DType::I32).and_then(|picks| self.g.reshape(picks, [rows]))?;
        let [gate, up] = if self.weights.has(FUSED_EXPERTS) {
            let both = self.weights.matrix(FUSED_EXPERTS, Role::Ordinary, None, Some(width))?;
            let half = both.shape()[both.shape().len() - 2] / 2;
            [both.rows(0..half)?, both.rows(half..2 * half)?]
        } else {
            [self.experts("gate", Role::Ordinary, count)?, self.experts("up", Role::Ordinary, count)?]
        };
        let down = self.experts("down", Role::Sensitive, count)?;
        for matrix in [&gate, &up, &down] {
            ensure!(matrix.shape()[0] == count, Invalid, "{matrix:?} are not the weights of {count} experts");
        }
        let halves = [self.g.project_by_expert(x, &gate, picks)?, self.g.project_by_expert(x, &up, picks)?];
        let results = self.gated(halves).and_then(|hidden| self.g.project_by_expert(hidden, &down, picks))?;
        let (results, shares) = (self.g.reshape(results, by_token)?, self.g.unsqueeze(shares, 2)?);
        let weighted = self.g.mul(results, shares)?;
        self.g.reduce(weighted, &[1], Reduce::Sum).and_then(|sum| self.g.squeeze(sum, &[1]))
    }

    /// One matrix of all experts, which a file has in one tensor or in one for each.
    fn experts(&mut self, part: &str, role: Role, count: usize) -> Result<Matrix> {
        let stacked = [format!("ffn_{part}_exps"), format!("mlp.experts.{part}_proj"), format!("experts.{part}_proj")];
        let stacked = stacked.each_ref().map(String::as_str);
        if self.weights.is_gguf() || self.weights.has(&stacked) {
            return self.weights.matrix(&stacked, role, None, None);
        }
        let own = |expert| self.weights.matrix(&[&format!("mlp.experts.{expert}.{part}_proj")], role, None, None);
        Matrix::stack(&(0..count).map(own).collect::<Result<Vec<_>>>()?)
    }
}
