"""Writers of data sets, VOC result files and ONNX models."""
