"""Running fmdnet without torch: weights files, ONNX Runtime, and finding out whether there is a GPU."""
