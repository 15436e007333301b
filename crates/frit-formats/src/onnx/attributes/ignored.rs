//! The attributes that an operator may leave unread. `scripts/checks/attributes.py` holds this list to ONNX's schemas.

use crate::onnx::syntax::OperatorName;

/// Operators, and attributes of theirs. Both are separated by spaces.
const IGNORED: &[(&str, &str)] = &[
    // Hints, which change no result.
    ("Add And Div Equal Gemm Greater Less Mul Or Pow Sub Xor", "broadcast"),
    ("GRU LSTM RNN", "output_sequence"),
    ("GroupNormalization Range", "stash_type"),
    ("LinearAttention", "chunk_size"),
    ("Optional", "type"),
    ("TopK", "sorted"),
    ("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", "nodes_hitrates nodes_hitrates_as_tensor"),
    // Settings for training.
    ("BatchNormalization", "is_test"),
    ("Dropout", "is_test ratio seed"),
    // Those that only some inputs, outputs or other attributes give a meaning.
    ("Attention", "kv_num_heads q_num_heads"),
    ("DequantizeLinear QuantizeLinear", "axis"),
    ("MaxPool", "storage_order"),
    ("Pad", "value"),
    ("Resize", "keep_aspect_ratio_policy"),
    ("Split", "num_outputs"),
    ("SplitToSequence", "keepdims"),
    ("CategoryMapper LabelEncoder", "default_float default_int64 default_string"),
    ("Imputer", "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64"),
    ("LinearClassifier", "multi_class"),
    ("SVMClassifier SVMRegressor", "kernel_params kernel_type prob_a prob_b support_vectors"),
    ("TfIdfVectorizer", "weights"),
];

pub(super) fn has(operator: &OperatorName, attribute: &str) -> bool {
    let lists = |words: &str, wanted: &str| words.split(' ').any(|word| word == wanted);
    // The first is opset 1's hint for working in place. ONNX leaves names with two underscores to tools.
    attribute == "consumed_inputs"
        || attribute.starts_with("__")
        || IGNORED
            .iter()
            .any(|(operators, attributes)| lists(operators, &operator.name) && lists(attributes, attribute))
}
