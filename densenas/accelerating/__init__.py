"""From a trained network to the fastest ONNX file within a loss of quality."""
