use frit_compiler::Precision;
use frit_ir::{DType, Value};

use crate::harness::{Case, assert_ran};

/// `max(x w + bias, -0.5) / 4`, plus `x` if it skips.
fn layer(case: &mut Case, x: Value, width: usize, skips: bool) -> Value {
    let depth = case.graph.shape(x)[1].as_usize().unwrap();
    let (w, bias) = (case.weight(&[depth, width]), case.weight(&[1, width]));
    let product = case.graph.matmul(x, w).unwrap();
    let inputs = [product, bias, x];
    let result = case.graph.map(&inputs[..2 + usize::from(skips)], |e, args| {
        let sum = e.add(args[0], args[1])?;
        let bounded = e.max(sum, -0.5)?;
        let scaled = e.mul(bounded, 0.25)?;
        if skips { e.add(scaled, args[2]) } else { Ok(scaled) }
    });
    result.unwrap()
}

fn network(rows: usize, open: &[usize]) -> Case {
    let mut case = Case::new();
    let x = case.open(DType::F32, &[rows, 37], open);
    let layers = [(24, false), (24, true), (24, true), (24, true), (7, false)];
    let result = layers.into_iter().fold(x, |x, (width, skips)| layer(&mut case, x, width, skips));
    case.output(result);
    case
}

#[test]
fn small_layers_are_one_kernel() {
    let reports = network(5, &[]).check_on_small_and_large();
    assert!(reports.iter().all(|report| report.steps.len() == 1));
    ["1 rows for each group", "4 rows for each group"].iter().for_each(|words| assert_ran(&reports, words));

    let mut narrow = network(3, &[]);
    (narrow.precision, narrow.tolerance) = (Precision::F16, 4e-3);
    assert_ran(&narrow.check(), "layers on chip");
}

#[test]
fn many_rows_take_a_product_for_each_layer() {
    assert_ran(&network(515, &[0]).check(), "tiles");
}

#[test]
fn a_result_that_others_read_ends_the_layers() {
    let mut case = Case::new();
    let (mut x, gate) = (case.input(&[3, 8]), case.input(&[3, 8]));
    for depth in 0..5 {
        x = layer(&mut case, x, 8, false);
        x = case.graph.map(&[x, gate], |e, args| e.mul(args[0], args[1])).unwrap();
        if depth == 1 || depth == 4 {
            case.output(x);
        }
    }
    assert!(case.check().iter().all(|report| report.steps.len() == 2));
}
