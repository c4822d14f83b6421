"""Integer operations on vectors of the CPU's register width. A lane is one int32 or a pair of int16.

Addition wraps on overflow. Values are bit-cast to `micl.ops.simd.Vector` and stored in float32 arrays, where
no floating-point arithmetic touches them.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config
from numba.core.codegen import get_host_cpu_features

from micl.ops.simd import get_int32_vector_type, make_binary_intrinsic, make_vector_constructors

# numba's cache key includes these features, so different CPU models can share one installation.
_CONFIGURED_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_CPU_FEATURES = get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
LANES = 16 if "+avx512bw" in _CPU_FEATURES else 8
broadcast, load, load_broadcast = make_vector_constructors(LANES)


def _make_integer_intrinsic(bits: int, emit: Callable[..., Any]) -> Any:
    integer_type = ir.VectorType(ir.IntType(bits), LANES * 32 // bits)

    def emit_with_bitcast(builder: Any, *operands: Any) -> Any:
        return builder.bitcast(
            emit(builder, *(builder.bitcast(value, integer_type) for value in operands)), operands[0].type
        )

    return make_binary_intrinsic(emit_with_bitcast)


def _emit_pack(builder: Any, *operands: Any) -> Any:
    float_type, int_type = operands[0].type, get_int32_vector_type(operands[0])
    # A float32 above 2²³ has no fractional bits, so the addition rounds and the low bits hold the integer.
    shifted = (builder.fadd(value, float_type(1.5 * 2**23), flags=["contract"]) for value in operands)
    low, high = (builder.bitcast(value, int_type) for value in shifted)
    return builder.bitcast(
        builder.or_(builder.and_(low, int_type(0xFFFF)), builder.shl(high, int_type(16))), float_type
    )


def _emit_multiply_add(builder: Any, left: Any, right: Any) -> Any:
    products = builder.mul(*(builder.sext(value, get_int32_vector_type(value)) for value in (left, right)))
    mask_type = ir.VectorType(ir.IntType(32), LANES)
    even, odd = (
        builder.shuffle_vector(products, products, mask_type(list(range(n, 2 * LANES, 2)))) for n in (0, 1)
    )
    return builder.add(even, odd)


def _emit_subtract(builder: Any, left: Any, right: Any) -> Any:
    return builder.sitofp(builder.sub(left, right), ir.VectorType(ir.FloatType(), LANES))


pack_int16 = make_binary_intrinsic(_emit_pack)
"""Rounds two float vectors in the int16 range, and packs them into one vector of pairs."""
add_int16 = _make_integer_intrinsic(16, ir.IRBuilder.add)
multiply_add_pairs = _make_integer_intrinsic(16, _emit_multiply_add)
"""Returns the int32 dot product of each lane's two pairs. LLVM compiles it to one `vpmaddwd`."""
add_int32 = _make_integer_intrinsic(32, ir.IRBuilder.add)
subtract_int32_to_float = _make_integer_intrinsic(32, _emit_subtract)
"""Subtracts two int32 vectors, and converts the result to float32."""
