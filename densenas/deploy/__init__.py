"""Shipping a network: ONNX export and measured latency."""
