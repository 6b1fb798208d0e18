"""A model as one ONNX graph, for programs that do not have fedsim."""
