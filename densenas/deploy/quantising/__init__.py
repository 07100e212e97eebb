"""Post-training quantisation of an ONNX graph to 8 bits, in standard operators."""
