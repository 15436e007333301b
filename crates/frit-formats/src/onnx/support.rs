//! Finds everything in a model that Frit does not have, before any input is known.

use std::collections::{BTreeMap, BTreeSet};

use frit_ir::{Context, Result, bail, ensure};

use super::syntax::{Attribute, OperatorName};
use super::{CustomOperators, NEWEST_OPSET, OnnxModel, ops};

/// Whether only ONNX Runtime's layout passes write this operator, which run above its extended level.
fn is_for_one_processor(operator: &OperatorName) -> bool {
    match operator.domain.as_str() {
        "com.microsoft" => operator.name.starts_with("Nhwc"),
        domain => matches!(domain, "com.microsoft.nchwc" | "com.ms.internal.nhwc"),
    }
}

impl OnnxModel {
    /// Fails with one list of all the unsupported operators, including those in subgraphs and functions.
    pub fn check_operators(&self, custom: &CustomOperators) -> Result<()> {
        let mut missing = BTreeMap::new();
        let mut called = BTreeSet::new();
        let mut pending = vec![(&self.body, &self.opsets)];
        while let Some((body, opsets)) = pending.pop() {
            let version = opsets.get("").copied().unwrap_or(NEWEST_OPSET);
            ensure!(
                (1..=NEWEST_OPSET).contains(&version),
                Unsupported,
                "the model uses opset {version}, and the newest that Frit knows is {NEWEST_OPSET}"
            );
            for node in &body.nodes {
                pending.extend(node.bodies().map(|body| (body, opsets)));
                if custom.find(&node.operator).is_some() {
                    continue;
                }
                if let Some(function) = self.functions.get(&node.operator) {
                    if called.insert(&node.operator) {
                        pending.push((&function.body, &function.opsets));
                        let defaults = function.defaults.iter().filter_map(|(_, default)| match default {
                            Attribute::Body(body) => Some((&**body, &function.opsets)),
                            _ => None,
                        });
                        pending.extend(defaults);
                    }
                } else if ops::find(&node.operator).is_none() {
                    *missing.entry(&node.operator).or_insert(0usize) += 1;
                }
            }
        }
        if let Some(operator) = missing.keys().find(|operator| is_for_one_processor(operator)) {
            bail!(
                Unsupported,
                "ONNX Runtime saved this model for one kind of processor, with operators such as {operator}: use the \
                 original, or save it at the extended level (GraphOptimizationLevel.ORT_ENABLE_EXTENDED)"
            );
        }
        if !missing.is_empty() {
            let entry = |(name, &count)| if count == 1 { format!("{name}") } else { format!("{name} ({count} nodes)") };
            let list: Vec<_> = missing.iter().map(entry).collect();
            bail!(Unsupported, "unsupported operator{}: {}", if list.len() == 1 { "" } else { "s" }, list.join(", "));
        }
        for port in self.inputs() {
            port.declared.dtype().context(|| format!("input {:?}", port.name))?;
        }
        Ok(())
    }
}
