"""What a layer has to do for one run, apart from how long that takes. `aten` and `onnx` work it out for operators."""
