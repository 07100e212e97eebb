"""Changes to a float ONNX graph that leave its outputs as they are."""
