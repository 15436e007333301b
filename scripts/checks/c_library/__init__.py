"""Programs in three languages, written for ONNX Runtime, on Frit's libonnxruntime."""
