//! The graph of BERT, RoBERTa and XLM-RoBERTa, for texts that are packed along one axis with no padding.

use frit::{Checkpoint, DType, Dim, Graph, Model, Result, Value};

use crate::decoder::Activation;
use crate::settings::Settings;

/// The names of the graph's inputs, which are `i32 [tokens]`. A token sees those from its start to before its end.
pub(super) const INPUTS: [&str; 5] = ["ids", "types", "positions", "starts", "ends"];

/// One more input of a graph that gives a row for each text: the first token of each.
pub(super) const FIRSTS: &str = "firsts";

pub(crate) fn is_built_in(config: &Settings) -> Result<bool> {
    Ok(matches!(config.get::<String>("model_type")?.as_deref(), Some("bert" | "roberta" | "xlm-roberta" | "camembert")))
}

/// What the graph gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Head {
    /// The last hidden state of each token.
    Tokens,
    /// That of each text's first token.
    First,
    /// A classifier's logit for each text.
    Score,
}

struct Bert<'a> {
    g: Graph,
    checkpoint: &'a Checkpoint,
    width: usize,
    epsilon: f32,
}

impl Bert<'_> {
    /// A tensor with rows of this length.
    fn matrix(&mut self, name: &str, columns: usize) -> Result<(Value, usize)> {
        let name = format!("{name}.weight");
        let rows = self.checkpoint.get(&name)?.shape().first().copied().unwrap_or(0);
        Ok((self.g.weight(self.checkpoint, &name, &[rows, columns])?, rows))
    }

    fn linear(&mut self, x: Value, name: &str) -> Result<Value> {
        let (weights, outputs) = self.matrix(name, self.g.length(x, -1)?.as_usize().unwrap_or(0))?;
        let bias = self.g.weight(self.checkpoint, &format!("{name}.bias"), &[outputs])?;
        self.g.linear(x, weights, Some(bias))
    }

    fn norm(&mut self, x: Value, block: &str) -> Result<Value> {
        // The first checkpoints have TensorFlow's names.
        let is_old = self.checkpoint.get(&format!("{block}.LayerNorm.gamma")).is_ok();
        let names = if is_old { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [scale, shift] =
            names.map(|name| self.g.weight(self.checkpoint, &format!("{block}.LayerNorm.{name}"), &[self.width]));
        self.g.layer_norm(x, scale?, shift?, self.epsilon)
    }

    /// The end of either block of a layer.
    fn add_and_norm(&mut self, x: Value, hidden: Value, block: &str) -> Result<Value> {
        let sum = self.linear(hidden, &format!("{block}.dense")).and_then(|change| self.g.add(change, x))?;
        self.norm(sum, block)
    }
}

/// The graph, and how many ids, token types and positions it has embeddings for.
pub(super) fn build(checkpoint: &Checkpoint, config: &Settings, head: Head) -> Result<(Model, [usize; 3])> {
    if let Some(kind) = config.get::<String>("position_embedding_type")?.filter(|kind| kind != "absolute") {
        return Err(config.unknown("position_embedding_type", &kind));
    }
    config.refuse_unread(|key| matches!(key, "is_decoder" | "quantization_config" | "pruned_heads"))?;
    let (width, heads) = (config.size("hidden_size", 768)?, config.size("num_attention_heads", 12)?);
    ensure!(width % heads == 0, Invalid, "a width of {width} can't be cut into {heads} heads");
    let (activation, layers) =
        (Activation::read(config, "hidden_act", Activation::Gelu)?, config.size("num_hidden_layers", 12)?);
    let root =
        checkpoint.names().find_map(|name| name.strip_suffix("embeddings.word_embeddings.weight")).unwrap_or_default();
    let b = &mut Bert { g: Graph::new(), checkpoint, width, epsilon: config.get("layer_norm_eps")?.unwrap_or(1e-12) };

    let tokens = Dim::from("tokens");
    let inputs = INPUTS.iter().map(|name| b.g.input(name, DType::I32, [tokens.clone()])).collect::<Result<Vec<_>>>()?;
    let (mut embedded, mut counts) = (Vec::new(), [0; 3]);
    for (at, name) in ["word", "token_type", "position"].into_iter().enumerate() {
        let table;
        (table, counts[at]) = b.matrix(&format!("{root}embeddings.{name}_embeddings"), width)?;
        embedded.push(b.g.gather(table, inputs[at], 0)?);
    }
    let sum = b.g.add(embedded[0], embedded[1]).and_then(|sum| b.g.add(sum, embedded[2]))?;
    let mut x = b.norm(sum, &format!("{root}embeddings"))?;
    for layer in 0..layers {
        b.g.set_label(&format!("layer {layer}"));
        let name = format!("{root}encoder.layer.{layer}");
        let [q, k, v] = ["query", "key", "value"].map(|part| {
            let projected = b.linear(x, &format!("{name}.attention.self.{part}"))?;
            b.g.reshape(projected, [tokens.clone(), heads.into(), (width / heads).into()])
        });
        let mixed =
            b.g.packed_attention([q?, k?, v?], [inputs[3], inputs[4]], ((width / heads) as f32).sqrt().recip())?;
        let mut mixed = b.g.reshape(mixed, [tokens.clone(), width.into()])?;
        // From here on, tokens don't affect each other.
        if layer + 1 == layers && head != Head::Tokens {
            let firsts = b.g.input(FIRSTS, DType::I32, ["texts".into()])?;
            (x, mixed) = (b.g.gather(x, firsts, 0)?, b.g.gather(mixed, firsts, 0)?);
        }
        x = b.add_and_norm(x, mixed, &format!("{name}.attention.output"))?;
        let hidden =
            b.linear(x, &format!("{name}.intermediate.dense")).and_then(|hidden| activation.apply(&mut b.g, hidden))?;
        x = b.add_and_norm(x, hidden, &format!("{name}.output"))?;
    }
    if head == Head::Score {
        b.g.set_label("classifier");
        let [first, second] = match checkpoint.get("classifier.out_proj.weight") {
            Ok(_) => ["classifier.dense".into(), "classifier.out_proj".into()],
            Err(_) => [format!("{root}pooler.dense"), "classifier".into()],
        };
        let pooled = b.linear(x, &first).and_then(|pooled| b.g.tanh(pooled))?;
        x = b.linear(pooled, &second)?;
    }
    b.g.output("rows", x)?;
    Ok((b.g.model()?, counts))
}
