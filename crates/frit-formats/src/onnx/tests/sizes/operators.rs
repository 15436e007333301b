//! Attributes, refusals and awkward values.

use super::super::*;

#[test]
fn an_attribute_that_nothing_reads_is_refused_by_name() {
    for (node, name) in [
        ("Relu x leak=1", "leak"),
        ("Add x x axis=1", "axis"),
        ("MeanVarianceNormalization x axes=[0] across_channels=1", "across_channels"),
        ("com.microsoft.Trilu x lower=1", "lower"),
    ] {
        let error = refusal(&format!("x:f32[2,2] -> y {{ y = {node} ; }}"));
        assert!(error.contains(&format!("attribute {name:?} is not supported")), "{error}");
    }
    for node in [
        "Relu x consumed_inputs=[0] __note=kept",
        "Dropout x is_test=1 ratio=1 seed=3",
        "TopK x [1] sorted=0",
        "ReduceSum x [0] noop_with_empty_axes=1",
        "Pad x [0,1,0,1] mode=edge value=0",
    ] {
        import(&format!("x:f32[2,2] -> y {{ y = {node} ; }}")).unwrap();
    }
}

#[test]
fn a_file_for_one_processor_says_how_to_save_it() {
    for operator in ["com.microsoft.nchwc.ReorderInput", "com.microsoft.NhwcMaxPool", "com.microsoft.NhwcFusedConv"] {
        let error = refusal(&format!("x:f32[1,8,2,2] -> y {{ y = {operator} x ; }}"));
        assert!(error.contains(operator) && error.contains("save it at the extended level"), "{error}");
    }
}

#[test]
fn samples_outside_an_image_do_not_read_its_edge() {
    let image = Tensor::new(&[1, 1, 2, 2], vec![f32::NAN, 1.0, 2.0, f32::INFINITY]).unwrap();
    let floats = |shape: &[usize], values: &[f32]| Tensor::new(shape, values.to_vec()).unwrap();
    for (node, second, wanted) in [
        ("GridSample x a", floats(&[1, 1, 2, 2], &[-3.0, -3.0, 1.0, 1.0]), "f32[1, 1, 1, 2] {0.0, inf}"),
        ("RoiAlign x a [0]", floats(&[1, 4], &[-9.0, -9.0, -8.0, -8.0]), "f32[1, 1, 1, 1] {0.0}"),
        ("MaxRoiPool x a pooled_shape=[1,1]", floats(&[1, 5], &[0.0, -9.0, -9.0, -8.0, -8.0]), "f32[1, 1, 1, 1] {0.0}"),
    ] {
        let text = format!("x:f32[1,1,2,2] a:f32 -> y {{ y = {node} ; }}");
        assert_eq!(run(&text, &[image.clone(), second]).0, wanted, "{node}");
    }
}
