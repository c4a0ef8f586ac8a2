"""`Predictor`, its outputs, file prediction and ONNX export."""
