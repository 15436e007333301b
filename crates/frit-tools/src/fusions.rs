//! The fusion analysis, as a table for people and as JSON.

use std::collections::BTreeMap;

use frit::Fusion;
use serde_json::json;

use crate::explain::some_of;

pub fn to_json(fusion: &Fusion) -> serde_json::Value {
    json!({
        "kind": fusion.kind.to_string(),
        "action": fusion.action,
        "nodes": fusion.nodes,
        "taken": fusion.is_taken(),
        "reason": fusion.declined,
        "saved_flops": fusion.saving.flops,
        "saved_bytes": fusion.saving.bytes,
        "saved_steps": fusion.saving.steps,
        "saved_ms": fusion.saving.seconds * 1e3,
    })
}

/// A heading for each action and outcome, with a line for each opportunity under it.
pub fn to_lines(fusions: &[Fusion]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&Fusion>>::new();
    fusions.iter().for_each(|fusion| {
        groups.entry((fusion.kind, &fusion.action, fusion.declined.as_ref())).or_default().push(fusion)
    });
    let taken = fusions.iter().filter(|fusion| fusion.is_taken()).count();
    let mut lines = vec![format!("\nfusions: {taken} of {} taken, each with its estimated saving", fusions.len())];
    for ((kind, action, declined), group) in groups {
        let outcome = declined.map_or_else(|| "taken".to_owned(), |reason| format!("not taken, as {reason}"));
        lines.push(format!("  {kind}: {action}: {outcome}"));
        lines.extend(
            group.iter().map(|fusion| format!("  {:11.3} ms  {}", fusion.saving.seconds * 1e3, some_of(&fusion.nodes))),
        );
    }
    lines
}
