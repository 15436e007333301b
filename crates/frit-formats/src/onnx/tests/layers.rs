//! What `scripts/generators/operator_cases` can't check against ONNX Runtime: symbolic sizes, refusals, randomness, and the
//! operators that it lacks on the CPU.

use frit_ir::{DType, Op};

use super::*;

/// The `f32` numbers 0, 1, 2, ... in this shape.
fn ramp(shape: &[usize]) -> Tensor {
    counting(shape).cast(DType::F32, &Limits::default()).unwrap()
}

/// The first output of each of two runs of one import.
fn twice(text: &str) -> [Vec<f64>; 2] {
    let graph = import(text).unwrap().graph;
    [(); 2].map(|()| evaluate(&graph, &[], &Limits::default()).unwrap()[0].scalars().map(Scalar::to_f64).collect())
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len();
    values.sum::<f64>() / count as f64
}

#[test]
fn image_sizes_stay_simple_and_need_no_run() {
    for (nodes, shape) in [
        ("y = Conv x k auto_pad=SAME_UPPER strides=[2,2] ;", "[b, 4, div(h+1, 2), div(w+1, 2)]"),
        (
            "t = Conv x k auto_pad=SAME_LOWER strides=[2,1] ; y = Conv t k auto_pad=SAME_LOWER strides=[2,1] ;",
            "[b, 4, div(h+3, 4), w]",
        ),
        ("y = ConvTranspose x k auto_pad=SAME_UPPER strides=[2,3] ;", "[b, 4, 2*h, 3*w]"),
        ("y = MaxPool x kernel_shape=[2,2] strides=[2,2] ceil_mode=1 ;", "[b, 4, div(h+1, 2), div(w+1, 2)]"),
        ("s = Cast [1,1,2,3] to=1 ; y = Resize x _ s mode=linear ;", "[b, 4, 2*h, 3*w]"),
        ("y = DepthToSpace x blocksize=2 ;", "[b, 1, 2*h, 2*w]"),
    ] {
        let graph = import(&format!("x:f32[b,4,h,w] k:f32[4,4,3,3] -> y {{ {nodes} }}")).unwrap().graph;
        assert!(graph.nodes().all(|node| node.op.defines().is_empty()), "{graph}");
        assert_eq!(graph.ty(graph.outputs()[0].value).to_string(), format!("f32{shape}"));
    }
}

#[test]
fn a_pool_that_is_too_long_by_less_than_a_stride_has_one_cell() {
    let pool = |node: &str| run(&format!("x:f32[1,1,n] -> y {{ y = {node} ; }}"), &[ramp(&[1, 1, 2])]).0;
    assert_eq!(pool("MaxPool x kernel_shape=[3] strides=[2]"), pool("GlobalMaxPool x"));
    assert_eq!(pool("AveragePool x kernel_shape=[4] strides=[3] count_include_pad=1"), pool("GlobalAveragePool x"));
    assert!(pool("MaxPool x kernel_shape=[4] strides=[2]").contains("[1, 1, 0]"));
}

#[test]
fn shared_key_heads_are_one_attention_and_are_not_copied() {
    let graph = import("q:f32[b,6,m,8] k:f32[b,2,n,8] -> y { y = Attention q k k is_causal=1 ; }").unwrap().graph;
    let attention = graph.nodes().find(|node| matches!(node.op, Op::Attention { .. })).unwrap();
    let types: Vec<_> = attention.inputs.iter().map(|&input| graph.ty(input).to_string()).collect();
    assert_eq!(types, ["f32[b, 2, 3, m, 8]", "f32[b, 2, 1, n, 8]", "f32[b, 2, 1, n, 8]", "i32[1, 1, 1, m, 1]"]);
}

#[test]
fn causal_masks_windows_and_lengths_make_no_matrix() {
    for node in [
        "Attention x x x is_causal=1 left_window_size=99 q_num_heads=2 kv_num_heads=2",
        "com.microsoft.MultiHeadAttention x x x _ lengths num_heads=2 unidirectional=1",
        "com.microsoft.GroupQueryAttention x x x _ _ lengths 32768 num_heads=2 kv_num_heads=2 local_window_size=99",
    ] {
        let graph = import(&format!("x:f32[1,32768,32] lengths:i32[1] -> y {{ y = {node} ; }}")).unwrap().graph;
        let counts =
            graph.nodes().flat_map(|node| node.outputs()).map(|value| graph.ty(value).count().as_usize().unwrap());
        assert_eq!(counts.max(), Some(32768 * 32), "{node}");
    }
}

#[test]
fn a_recurrent_layer_keeps_its_weights_constant_inside_the_loop() {
    let text = "x:f32[t,b,1] -> y { c = Cast [1] to=1 ; w = Reshape c [1,1,1] ; y = RNN x w w hidden_size=1 ; }";
    let graph = import(text).unwrap().graph;
    let body = graph.nodes().find_map(|node| node.op.subgraphs().next()).unwrap();
    let inputs: Vec<_> = body.inputs().iter().map(|port| body.ty(port.value).to_string()).collect();
    assert_eq!(inputs, ["i64[]", "f32[b, 1]", "f32[t, b, 1]"]);
}

#[test]
fn malformed_attributes_are_refused_by_name() {
    for (node, cause) in [
        ("Conv x k strides=[1]", "\"strides\" has 1 values, but must have 2"),
        ("Conv x k strides=[1,0]", "\"strides\" is [1, 0]"),
        ("Conv x k pads=[0,0,0,-1]", "\"pads\": -1 is negative"),
        ("Conv x k dilations=[1,9223372036854775807]", "\"dilations\" is"),
        ("Conv x k group=0", "\"group\" is 0"),
        ("Conv x k kernel_shape=[3,2]", "\"kernel_shape\" is [3, 2], but the filters are [3, 3]"),
        ("Conv x k auto_pad=SAME", "\"auto_pad\" is \"SAME\""),
        ("MaxPool x", "\"kernel_shape\" is missing"),
        ("DepthToSpace x blocksize=0", "can't be split into 0 equal parts"),
        ("GroupNormalization x k k num_groups=3", "4, can't be split into 3 equal parts"),
        ("Resize x _ _ [1,4,2]", "the sizes must have shape [4], not [3]"),
        ("LRN x size=0", "\"size\" is 0"),
        ("Attention x x x is_causal=2", "\"is_causal\" is 2"),
        ("AveragePool x kernel_shape=[2,2] dilations=[2,2] strides=[2,2] ceil_mode=1 count_include_pad=1", "overhang"),
        ("com.microsoft.Gelu x approximate=tanh", "attribute \"approximate\" is not supported"),
        ("com.microsoft.QuickGelu x k", "input 1 is not supported"),
        ("com.microsoft.DecoderMaskedMultiHeadAttention x x x _ _ x x num_heads=1", "needs past_present_share_buffer"),
        ("com.microsoft.MatMulNBits x k k weight_prepacked=1", "\"weight_prepacked\" is not supported"),
    ] {
        let message = refusal(&format!("x:f32[1,4,8,8] k:f32[4,4,3,3] -> y {{ y = {node} ; }}"));
        assert!(message.contains(cause), "{node}: {message}");
    }
}

#[test]
fn a_seed_fixes_the_stream_and_every_run_continues_it() {
    let text = |seed: &str| format!("-> y {{ y = RandomNormal shape=[4000] mean=3 scale=2 {seed} ; }}");
    let [first, second] = twice(&text("seed=7"));
    assert_eq!(twice(&text("seed=7")), [first.clone(), second.clone()]);
    assert_ne!(first, second);
    assert_ne!(first, twice(&text("seed=8"))[0]);
    assert_ne!(twice(&text("")), twice(&text("")));
    assert!((mean(first.iter().copied()) - 3.0).abs() < 0.15);
    assert!((mean(first.iter().map(|x| (x - 3.0).powi(2))) - 4.0).abs() < 0.4);
}

#[test]
fn draws_follow_their_distributions() {
    for (nodes, low, expected, high) in [
        ("y = RandomUniform shape=[4000] low=2 high=3 seed=1 ;", 2.0, 2.5, 3.0),
        ("p = Expand 0.25 [4000] ; y = Bernoulli p seed=1 ;", 0.0, 0.25, 1.0),
        ("x = Expand 1.0 [4000] ; y = Dropout x 0.5 true seed=1 ;", 0.0, 1.0, 2.0),
        (
            "c = Cast [0,1,3,0] to=1 ; l = Log c ; x = Reshape l [1,4] ; y = Multinomial x sample_size=4000 seed=1 ;",
            1.0,
            1.75,
            2.0,
        ),
    ] {
        let [draws, _] = twice(&format!("-> y {{ {nodes} }}"));
        assert!(draws.iter().all(|draw| (low..=high).contains(draw)), "{nodes}");
        assert!((mean(draws.into_iter()) - expected).abs() < 0.06, "{nodes}");
    }
}

#[test]
fn fused_diffusion_layers_equal_their_spelled_out_forms() {
    let norm = "t = Transpose s perm=[0,3,1,2] ; n = GroupNormalization t v v num_groups=2 ; \
                u = Transpose n perm=[0,2,3,1] ;";
    for (fused, spelled) in [
        ("com.microsoft.BiasAdd x v x", "s = Add x v ; y = Add s x ;".to_owned()),
        (
            "com.microsoft.BiasSplitGelu x v",
            "s = Add x v ; a b = Split s axis=3 num_outputs=2 ; g = Gelu b ; y = Mul a g ;".into(),
        ),
        ("com.microsoft.GroupNorm x v v groups=2 activation=0", format!("s = Identity x ; {norm} y = Identity u ;")),
        (
            "com.microsoft.SkipGroupNorm x v v x v groups=2 activation=1",
            format!("a = Add x v ; s = Add a x ; {norm} y = Swish u ;"),
        ),
        (
            "com.microsoft.NhwcConv x x",
            "t = Transpose x perm=[0,3,1,2] ; c = Conv t t ; y = Transpose c perm=[0,2,3,1] ;".into(),
        ),
    ] {
        let [fused, spelled] = [format!("y = {fused} ;"), spelled].map(|nodes| {
            let graph = import(&format!("x:f32[2,2,3,4] v:f32[4] -> y {{ {nodes} }}")).unwrap().graph;
            evaluate(&graph, &[ramp(&[2, 2, 3, 4]), ramp(&[4])], &Limits::default()).unwrap().remove(0)
        });
        assert_eq!(fused.shape(), spelled.shape());
        assert!(fused.scalars().zip(spelled.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5));
    }
}

#[test]
fn overlapping_blocks_add_up_in_three_dimensions() {
    let text = "x:f32[1,2,3] -> y { y = Col2Im x [3,1,1] [2,1,1] pads=[1,0,0,0,0,0] ; }";
    assert_eq!(run_unpinned(text, &[ramp(&[1, 2, 3])]), "f32[1, 1, 3, 1, 1] {4.0, 6.0, 5.0}");
}

#[test]
fn nothing_is_sampled_from_an_empty_axis() {
    for node in [
        "Resize x _ _ [1,1,2,3] mode=linear",
        "Resize x _ _ [1,1,2,3] mode=nearest",
        "GridSample x g padding_mode=border",
    ] {
        let text = format!("x:f32[1,1,h,3] g:f32[1,1,1,2] -> y {{ y = {node} ; }}");
        let inputs = [Tensor::new::<f32>(&[1, 1, 0, 3], vec![]), Tensor::new(&[1, 1, 1, 2], vec![0f32; 2])];
        let error = run_values(&model(&text), &inputs.map(|input| input.unwrap().into())).unwrap_err().to_string();
        assert!(error.contains("out of range for an axis of length 0"), "{node}: {error}");
    }
}
