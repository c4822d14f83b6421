"""Tensor operators: boxes, NMS, pooling and the dense CRF."""
