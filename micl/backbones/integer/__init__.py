"""Vision transformer blocks with int16 matrix multiplication, for CPUs with AVX2 or AVX-512."""
