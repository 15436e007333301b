"""Third-party packages, unchanged, on onnxruntime and on Frit in its place."""
