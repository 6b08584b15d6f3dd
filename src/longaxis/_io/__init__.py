"""Tables in and out, the model file and ONNX."""
