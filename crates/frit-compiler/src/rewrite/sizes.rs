//! Uses the equalities that a graph checks to spell equal sizes alike.

use frit_ir::{Check, Dim, Graph, Relation, Result, Symbol};
use rustc_hash::FxHashMap;

use super::rewriter::Pass;
use crate::Options;
use crate::uses::Uses;

/// Replacements for parts of sizes. No replacement holds a part that is itself replaced.
#[derive(Clone, Default)]
struct Substitution(FxHashMap<Dim, Dim>);

impl Substitution {
    /// Bounds the work of keeping replacements up to date.
    const MAX_ENTRIES: usize = 512;

    fn apply(&self, dim: &Dim) -> Dim {
        dim.substitute(&|part| self.0.get(part).cloned())
    }

    /// Adds, for each equality, the simplest of its solutions that `usable` accepts.
    fn solve(&mut self, graph: &Graph, usable: impl Fn(&Dim, &Dim) -> bool) {
        for check in graph.checks().iter().filter(|check| check.relation == Relation::Equal) {
            let solutions = self.apply(&(&check.left - &check.right)).solutions();
            let solutions = solutions.into_iter().filter(|(part, value)| usable(part, value));
            let best = solutions.min_by(|a, b| (a.1.complexity(), &a.1).cmp(&(b.1.complexity(), &b.1)));
            if let Some((part, value)) = best.filter(|_| self.0.len() < Self::MAX_ENTRIES) {
                let update =
                    |known: &mut Dim| *known = known.substitute(&|other| (*other == part).then(|| value.clone()));
                self.0.values_mut().for_each(update);
                self.0.insert(part, value);
            }
        }
    }
}

/// Replaces each input size that the others determine, and each quotient, minimum or maximum that equals something simpler.
///
/// With a mask of length `total` beside `past` cached and `new` fresh tokens, the mask's axis becomes `past + new`, which
/// is tested when inputs are bound. The other equalities stay as checks.
pub fn unify(graph: Graph, options: &Options) -> Result<Graph> {
    let mut symbols = Substitution::default();
    symbols.solve(&graph, |part, value| {
        matches!(part.as_symbol(), Some(Symbol::Input(_))) && !value.depends_on_data() && value.is_non_negative()
    });
    let mut all = symbols.clone();
    all.solve(&graph, |part, value| {
        // A symbol that the part lacks may not have its value yet where the part is used.
        let brings_data =
            value.any_symbol(|new| !matches!(new, Symbol::Input(_)) && !part.any_symbol(|old| old == new));
        part.as_symbol().is_none() && value.complexity() < part.complexity() && !brings_data
    });
    if all.0.is_empty() { Ok(graph) } else { substitute(&graph, &symbols, &all, options) }
}

fn substitute(old: &Graph, symbols: &Substitution, all: &Substitution, options: &Options) -> Result<Graph> {
    let uses = Uses::new(old);
    let mut pass = Pass::start(old, &uses, &[], options);
    for check in old.checks() {
        let check = Check { left: symbols.apply(&check.left), right: symbols.apply(&check.right), ..check.clone() };
        if Check::decide(&check.left, check.relation, &check.right) != Some(true) {
            pass.graph.add_check(check);
        }
    }
    pass.run(&mut |pass, node| {
        let mut op = node.op.clone();
        op.dims_mut().into_iter().for_each(|dim| *dim = all.apply(dim));
        for subgraph in op.subgraphs_mut() {
            *subgraph = substitute(subgraph, symbols, all, options)?.into();
        }
        pass.copy_as(node, op)
    })
}
