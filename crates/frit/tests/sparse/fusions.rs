//! The analysis says what the program does.

use frit::{Device, Explanation, Fusion, FusionKind, Profile, Reduce};

use super::{Case, EDGES, NODES, count, operators};

#[track_caller]
fn only<'a>(explanation: &'a Explanation, action: &str) -> &'a Fusion {
    let found: Vec<_> = explanation.fusions.iter().filter(|fusion| fusion.action.contains(action)).collect();
    assert_eq!(found.len(), 1, "{:#?}", explanation.fusions);
    found[0]
}

#[test]
fn the_aggregation_runs_at_the_narrower_width() {
    for (depth, columns) in [(96, 20), (20, 96), (70, 70)] {
        for written_first in [true, false] {
            let mut case = Case::new();
            let (x, w) = (case.floats(true, &[NODES, depth]), case.floats(false, &[depth, columns]));
            let (list, bias) = (case.indices(true, &[2, EDGES], NODES), case.floats(false, &[columns]));
            let g = &mut case.g;
            let mixed = match written_first {
                true => g.aggregate(x, list, Reduce::Mean).and_then(|mean| g.matmul(mean, w)),
                false => g.matmul(x, w).and_then(|product| g.aggregate(product, list, Reduce::Mean)),
            };
            let result = mixed.and_then(|mixed| g.add(mixed, bias)).and_then(|biased| g.tanh(biased)).unwrap();
            let (explanation, narrows) = (case.check(result), columns < depth);
            assert_eq!(
                operators(&explanation)
                    .into_iter()
                    .filter(|name| !matches!(*name, "sort_edges" | "gather"))
                    .collect::<Vec<_>>(),
                if narrows { &["matmul", "aggregate"][..] } else { &["aggregate_matmul"] }
            );
            let order = only(&explanation, if written_first { "A(XW)" } else { "(AX)W" });
            assert_eq!((order.kind, order.is_taken()), (FusionKind::GraphDense, written_first == narrows));
            assert_eq!(order.saving.seconds > 0.0, order.is_taken());
        }
    }
}

#[test]
fn a_reordering_that_could_change_more_than_rounding_is_declined_with_its_reason() {
    for (weights_are_input, has_values, reason) in [(true, false, "not known yet"), (false, true, "negative entries")] {
        let mut case = Case::new();
        let (x, w) = (case.floats(true, &[NODES, 96]), case.floats(weights_are_input, &[96, 20]));
        let (list, values) = (case.indices(true, &[2, EDGES], NODES), case.floats(true, &[EDGES]));
        let g = &mut case.g;
        let edges = g.edge_list(list, super::dim(NODES)).unwrap();
        let matrix = g.replace_values(&edges, has_values.then_some(values)).unwrap();
        let result = g.sparse_matmul(&matrix, x).and_then(|sums| g.matmul(sums, w)).unwrap();
        assert!(only(&case.check(result), "A(XW)").declined.as_ref().is_some_and(|why| why.contains(reason)));
    }
}

#[test]
fn a_normalized_adjacency_matrix_is_known_to_be_safe_to_reorder() {
    let mut case = Case::new();
    let (x, w) = (case.floats(true, &[NODES, 96]), case.floats(false, &[20, 96]));
    let list = case.indices(true, &[2, EDGES], NODES);
    let result = case.g.gcn_conv(x, list, w, None).unwrap();
    assert_eq!(only(&case.check(result), "A(XW)").declined, None);
}

#[test]
fn a_joined_step_handles_a_large_table_and_a_node_with_most_of_the_edges() {
    let (mut case, nodes, edges) = (Case::new(), 4999, 7000);
    let (x, w, sources) =
        (case.floats(true, &[nodes, 110]), case.floats(false, &[110, 131]), case.indices(true, &[edges], nodes));
    let targets = (0..edges as i64).map(|edge| if edge % 4 == 0 { edge / 40 } else { 77 }).collect();
    let targets = case.add(true, frit::Tensor::new(&[edges], targets).unwrap());
    let matrix = case.g.coo(targets, sources, None, [175.into(), super::dim(nodes)]).unwrap();
    let result = case.g.aggregate(x, &matrix, Reduce::Mean).and_then(|mean| case.g.matmul(mean, w)).unwrap();
    assert_eq!(count(&case.check(result), "aggregate_matmul"), 1);
}

#[test]
fn own_rows_join_the_product_of_its_aggregate() {
    for (spelling, own_first) in [("sum", false), ("sum", true), ("concat", false), ("concat", true)] {
        let mut case = Case::new();
        let (x, list) = (case.floats(true, &[NODES, 37]), case.indices(true, &[2, EDGES], NODES));
        let mut sides = [(case.g.aggregate(x, list, Reduce::Mean).unwrap(), 37), (case.floats(true, &[NODES, 21]), 21)];
        sides.rotate_left(usize::from(own_first));
        let result = if spelling == "sum" {
            let [a, b] = sides.map(|(side, depth)| {
                let (w, bias) = (case.floats(false, &[70, depth]), case.floats(false, &[70]));
                case.g.linear(side, w, Some(bias)).unwrap()
            });
            case.g.add(a, b)
        } else {
            let w = case.floats(false, &[58, 70]);
            case.g.concat(&sides.map(|(side, _)| side), 1).and_then(|both| case.g.matmul(both, w))
        };
        let result = case.g.tanh(result.unwrap()).unwrap();
        let explanation = case.check(result);
        assert_eq!(["aggregate_matmul", "matmul", "copy"].map(|name| count(&explanation, name)), [1, 0, 0]);
    }
}

#[test]
fn a_maximum_stays_before_the_product_and_an_output_stays_in_memory() {
    for is_output in [false, true] {
        let mut case = Case::new();
        let (x, w, list) =
            (case.floats(true, &[NODES, 96]), case.floats(false, &[96, 7]), case.indices(true, &[2, EDGES], NODES));
        let largest = case.g.aggregate(x, list, Reduce::Max).unwrap();
        if is_output {
            case.g.output("largest", largest).unwrap();
        }
        let result = case.g.matmul(largest, w).unwrap();
        let explanation = case.check(result);
        assert_eq!(count(&explanation, "aggregate_matmul"), usize::from(!is_output));
        assert_eq!(
            only(&explanation, "from the cache")
                .declined
                .as_ref()
                .is_some_and(|reason| reason.contains("needed elsewhere")),
            is_output
        );
    }
}

#[test]
fn constants_in_a_chain_are_multiplied_only_when_that_saves_work() {
    for (widths, products) in [(&[40, 64, 50, 30][..], 1), (&[64, 4, 64], 2), (&[64, 4, 64, 64], 2)] {
        for on_right in [true, false] {
            let mut case = Case::new();
            let mut x = case.floats(true, &if on_right { [NODES, widths[0]] } else { [widths[0], NODES] });
            for pair in widths.windows(2) {
                let (w, bias) = (case.floats(false, &[pair[1], pair[0]]), case.floats(false, &[pair[1]]));
                x = if on_right { case.g.linear(x, w, Some(bias)) } else { case.g.matmul(w, x) }.unwrap();
            }
            let explanation = case.check(x);
            let chain = explanation.fusions.iter().filter(|fusion| fusion.kind == FusionKind::DenseDense);
            assert_eq!(count(&explanation, "matmul"), products);
            assert_eq!(chain.filter(|fusion| fusion.is_taken()).count(), widths.len() - 1 - products);
        }
    }
}

#[test]
fn a_densified_matrix_stays_sparse_where_that_pays() {
    for (entries, is_input, stays_sparse) in [(200, false, true), (200, true, true), (60_000, false, false)] {
        for (on_left, transposed) in [(true, false), (true, true), (false, false), (false, true)] {
            let mut case = Case::new();
            let (rows, columns) = (case.indices(is_input, &[entries], 290), case.indices(is_input, &[entries], 270));
            let (values, [height, width]) =
                (case.floats(is_input, &[entries]), if transposed { [270, 290] } else { [290, 270] });
            let x = case.floats(true, &if on_left { [2, width, 5] } else { [2, 5, height] });
            let g = &mut case.g;
            // Positions repeat, so entries of both signs could cancel.
            let values = g.abs(values).unwrap();
            let dense = g
                .coo(rows, columns, Some(values), [290.into(), 270.into()])
                .and_then(|matrix| g.to_dense(&matrix))
                .unwrap();
            let dense = g.transpose(dense, if transposed { &[1, 0] } else { &[0, 1] }).unwrap();
            let result = if on_left { g.matmul(dense, x) } else { g.matmul(x, dense) }.unwrap();
            let explanation = case.check(result);
            let fusion = only(&explanation, "keep the matrix sparse");
            assert_eq!((fusion.kind, fusion.is_taken()), (FusionKind::SparseDense, stays_sparse));
            assert_eq!(count(&explanation, "matmul"), usize::from(!stays_sparse));
        }
    }
}

#[test]
fn the_analysis_needs_no_run_and_is_empty_without_fusion() {
    let mut case = Case::new();
    let x = case.floats(true, &[NODES, 8]);
    case.g.set_label("first");
    let shared = case.g.exp(x).unwrap();
    case.g.set_label("second");
    let result = case.g.neg(shared).and_then(|negated| case.g.tanh(negated)).unwrap();
    let model = case.model(&[result, shared]);
    let fusions = model.fusions(Device::Cpu, Profile::default()).unwrap();
    let outcomes: Vec<_> =
        fusions.iter().map(|fusion| (fusion.kind, fusion.nodes.join(" "), fusion.is_taken())).collect();
    assert_eq!(
        outcomes,
        [(FusionKind::Elementwise, "second".into(), true), (FusionKind::Elementwise, "first second".into(), false)]
    );
    assert!(model.fusions(Device::Cpu, Profile::default().with_fusion(false)).unwrap().is_empty());
}
