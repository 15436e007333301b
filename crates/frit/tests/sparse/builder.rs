//! What each of the builder's methods means.

use frit::{DType, Device, Profile, Reduce, Sparse, Tensor, Value};

use super::{Case, EDGES, NODES, assert_no_stored_messages, count, dim, run};

fn tensor<T: frit::Element>(shape: &[usize], values: &[T]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

fn random_matrix(case: &mut Case, is_input: bool, [height, width]: [usize; 2], entries: usize) -> Sparse {
    let (rows, columns) = (case.indices(is_input, &[entries], height), case.indices(is_input, &[entries], width));
    let values = case.floats(is_input, &[entries]);
    case.g.coo(rows, columns, Some(values), [height.into(), width.into()]).unwrap()
}

#[test]
fn aggregation_handles_isolated_nodes_self_loops_and_repeated_edges() {
    // Node 0 hears from 1 twice and from 2, node 1 from itself, and node 2 from nobody.
    let cases = [
        (Reduce::Sum, false, [0.0, -2.0, 0.0]),
        (Reduce::Mean, false, [0.0, -2.0, 0.0]),
        (Reduce::Max, false, [4.0, -2.0, 0.0]),
        (Reduce::Min, false, [-2.0, -2.0, 0.0]),
        (Reduce::Sum, true, [6.0, -4.0, 0.0]),
        (Reduce::Mean, true, [2.0, -4.0, 0.0]),
        (Reduce::Max, true, [12.0, -4.0, 0.0]),
        (Reduce::Min, true, [-4.0, -4.0, 0.0]),
    ];
    for ((kind, weighted, expected), is_input) in cases.into_iter().flat_map(|case| [(case, true), (case, false)]) {
        let mut case = Case::new();
        let x = case.add(true, tensor(&[3], &[1f32, -2.0, 4.0]));
        let list = case.add(is_input, tensor(&[2, 4], &[1i32, 1, 2, 1, 0, 1, 0, 0]));
        let weights = case.add(is_input, tensor(&[4], &[1f32, 2.0, 3.0, 2.0]));
        let edges = case.g.edge_list(list, 3).unwrap();
        let edges = case.g.replace_values(&edges, weighted.then_some(weights)).unwrap();
        let (found, expected) =
            (case.g.aggregate(x, &edges, kind).unwrap(), case.add(false, tensor::<f32>(&[3], &expected)));
        case.check_equal(found, expected);
    }
}

#[test]
fn a_graph_without_edges_aggregates_to_zeros() {
    for kind in [Reduce::Sum, Reduce::Mean, Reduce::Max] {
        let mut case = Case::new();
        let (x, w) = (case.floats(true, &[5, 9]), case.floats(false, &[9, 20]));
        let list = case.g.input("list", DType::I64, [2.into(), "edges".into()]).unwrap();
        case.inputs.push(("list".into(), tensor::<i64>(&[2, 0], &[])));
        let mixed = case.g.aggregate(x, list, kind).unwrap();
        let (found, zeros) = (case.g.matmul(mixed, w).unwrap(), case.add(false, tensor(&[5, 20], &[0f32; 100])));
        case.check_equal(found, zeros);
    }
}

#[test]
fn products_agree_with_the_dense_matrix_in_every_form() {
    type Form = fn(&mut Case, Sparse) -> Sparse;
    let forms: [Form; 4] = [
        |_, matrix| matrix,
        |case, matrix| case.g.to_csr(&matrix).unwrap(),
        |case, matrix| case.g.to_csr(&matrix).and_then(|csr| case.g.sparse_transpose(&csr)).unwrap(),
        |case, matrix| case.g.to_dense(&matrix).and_then(|dense| case.g.to_sparse(dense)).unwrap(),
    ];
    for (form, is_input, on_left) in
        forms.into_iter().flat_map(|form| [(form, true, true), (form, false, true), (form, true, false)])
    {
        let mut case = Case::new();
        let original = random_matrix(&mut case, is_input, [23, 37], 150);
        let (matrix, mut dense) = (form(&mut case, original.clone()), case.g.to_dense(&original).unwrap());
        if matrix.shape() != original.shape() {
            dense = case.g.transpose(dense, &[1, 0]).unwrap();
        }
        let [height, width] = matrix.shape().clone().map(|length| length.as_usize().unwrap());
        let x = case.floats(true, &if on_left { [width, 19] } else { [19, height] });
        let (found, expected) = match on_left {
            true => (case.g.sparse_matmul(&matrix, x), case.g.matmul(dense, x)),
            false => (case.g.matmul_sparse(x, &matrix), case.g.matmul(x, dense)),
        };
        case.check_equal(found.unwrap(), expected.unwrap());
    }
}

#[test]
fn the_sampled_product_is_the_dense_one_at_the_entries() {
    let mut case = Case::new();
    let pattern = random_matrix(&mut case, true, [23, 37], EDGES);
    let pattern = case.g.to_csr(&pattern).unwrap();
    let (a, b) = (case.floats(true, &[23, 40]), case.floats(true, &[37, 40]));
    let g = &mut case.g;
    let found = g.sampled_matmul(&pattern, a, b).unwrap();
    let rows = g.linear(a, b, None).and_then(|all| g.gather(all, pattern.rows(), 0)).unwrap();
    let expected = g
        .unsqueeze(pattern.columns(), 1)
        .and_then(|at| g.gather_elements(rows, at, 1))
        .and_then(|picked| g.squeeze(picked, &[1]));
    case.check_equal(found, expected.unwrap());
}

/// The dense `A + I` of some distinct edges among 4 nodes, and their list.
fn small_graph(case: &mut Case) -> (Value, Value) {
    let dense = [1f32, 1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0];
    (case.add(false, tensor(&[4, 4], &dense)), case.add(true, tensor(&[2, 4], &[1i64, 0, 1, 2, 2, 1, 0, 0])))
}

#[test]
fn a_graph_convolution_follows_its_formula() -> frit::Result<()> {
    let mut case = Case::new();
    let ((adjacency, list), x, w) = (small_graph(&mut case), case.floats(true, &[4, 6]), case.floats(false, &[5, 6]));
    let g = &mut case.g;
    let found = g.gcn_conv(x, list, w, None)?;
    let roots = g.reduce(adjacency, &[1], Reduce::Sum).and_then(|sums| g.sqrt(sums))?;
    let mixed = g.div(x, roots).and_then(|scaled| g.matmul(adjacency, scaled)).and_then(|sums| g.div(sums, roots))?;
    let expected = g.linear(mixed, w, None)?;
    case.check_equal(found, expected);
    Ok(())
}

#[test]
fn graph_attention_is_masked_dense_attention() -> frit::Result<()> {
    let mut case = Case::new();
    let ((adjacency, list), x, w) = (small_graph(&mut case), case.floats(true, &[4, 6]), case.floats(false, &[10, 6]));
    let vectors = [case.floats(false, &[2, 5]), case.floats(false, &[2, 5])];
    let g = &mut case.g;
    let edges = g.edge_list(list, 4).and_then(|edges| g.add_self_loops(&edges))?;
    let found = g.gat_conv(x, &edges, w, vectors)?;

    let heads = g
        .linear(x, w, None)
        .and_then(|h| g.reshape(h, [4.into(), 2.into(), 5.into()]))
        .and_then(|h| g.transpose(h, &[1, 0, 2]))?;
    let [source, target] =
        vectors.map(|vector| g.unsqueeze(vector, 2).and_then(|vector| g.matmul(heads, vector)).unwrap());
    let sums = g.transpose(source, &[0, 2, 1]).and_then(|source| g.add(source, target))?;
    let leaky =
        [g.affine(sums, 0.2, 0.0)?, g.relu(sums).and_then(|positive| g.affine(positive, 0.8, 0.0))?, g.log(adjacency)?];
    let weights =
        g.add(leaky[0], leaky[1]).and_then(|scores| g.add(scores, leaky[2])).and_then(|masked| g.softmax(masked, 2))?;
    let mixed = g.matmul(weights, heads).and_then(|mixed| g.transpose(mixed, &[1, 0, 2]))?;
    let expected = g.reshape(mixed, [4.into(), 10.into()])?;
    case.check_equal(found, expected);
    Ok(())
}

#[test]
fn embedding_bags_combine_their_rows() {
    let mut case = Case::new();
    let table = case.add(false, tensor(&[3, 2], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]));
    let (indices, offsets) =
        (case.add(true, tensor(&[3], &[2i64, 0, 1])), case.add(true, tensor(&[4], &[0i32, 2, 2, 3])));
    let found = case.g.embedding_bag(table, indices, offsets, None, Reduce::Mean).unwrap();
    let expected = case.add(false, tensor(&[3, 2], &[3f32, 4.0, 0.0, 0.0, 3.0, 4.0]));
    case.check_equal(found, expected);
}

#[test]
fn layers_share_one_sort_and_store_no_messages() -> frit::Result<()> {
    let mut case = Case::new();
    let (x, list) = (case.floats(true, &[NODES, 48]), case.indices(true, &[2, EDGES], NODES));
    let [a, b, c, d] = [(); 4].map(|()| case.floats(false, &[48, 48]));
    let vectors = [case.floats(false, &[3, 16]), case.floats(false, &[3, 16])];
    let g = &mut case.g;
    let x = g.sage_conv(x, list, Reduce::Mean, [a, b], None).and_then(|x| g.relu(x))?;
    let x = g.sage_conv(x, list, Reduce::Max, [c, b], None).and_then(|x| g.affine(x, 0.01, 0.0))?;
    let x = g.gat_conv(x, list, d, vectors)?;
    let edges = g.edge_list(list, dim(NODES))?;
    let scores = g.sampled_matmul(&edges, x, x).and_then(|scores| g.unsqueeze(scores, 1))?;
    let (from, to) = (g.gather(x, edges.columns(), 0)?, g.gather(x, edges.rows(), 0)?);
    let messages = g.sub(from, to).and_then(|gap| g.mul(gap, scores)).and_then(|scaled| g.tanh(scaled))?;
    let result = g.reduce_messages(messages, &edges, Reduce::Sum)?;
    let explanation = case.check(result);
    assert_eq!(count(&explanation, "sort_edges"), 1);
    assert_no_stored_messages(&explanation, 48);
    Ok(())
}

#[test]
fn constant_edges_are_sorted_ahead() {
    let mut case = Case::new();
    let (x, list, w) =
        (case.floats(true, &[50, 24]), case.indices(false, &[2, EDGES], 50), case.floats(false, &[24, 24]));
    let result = case.g.gcn_conv(x, list, w, None).unwrap();
    assert_eq!(super::operators(&case.check(result)), ["aggregate_matmul"]);
}

#[test]
fn bad_indices_and_offsets_are_errors_that_name_them() {
    let cases: [(&[i64], &[i64], &str); 4] = [
        (&[0, 1, 3], &[0, 7, 1], "index 7 is out of range"),
        (&[0, 4, 3], &[0, 1, 1], "row offset 1 is 4"),
        (&[0, 2, 2], &[0, 1, 1], "row offset 2 is 2"),
        (&[-1, 2, 3], &[0, 1, 1], "row offset 0 is -1"),
    ];
    for (offsets, columns, cause) in cases {
        for (is_input, device) in [(false, Device::Cpu), (true, Device::Cpu), (true, Device::Reference)] {
            let mut case = Case::new();
            let (offsets, columns) =
                (case.add(is_input, tensor(&[3], offsets)), case.add(is_input, tensor(&[3], columns)));
            let x = case.floats(true, &[4, 20]);
            let outcome = case.g.csr(offsets, columns, None, 4).and_then(|matrix| {
                assert!(is_input, "a broken constant was accepted");
                let product = case.g.sparse_matmul(&matrix, x)?;
                run(&case.model(&[product]), device, Profile::default(), &case.inputs)
            });
            let message = outcome.map(drop).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
