"""What the stand-in for the onnxruntime package needs beyond `frit`'s own names."""
