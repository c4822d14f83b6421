"""A float32 SIMD vector type for numba kernels. LLVM maps it to the vector registers of any CPU.

numba auto-vectorizes only long loops, and compiles a row of eight classes or channels to scalar code. Vectors
support + - * / with vectors and scalars. An index is a flat offset into a C-contiguous array, and is not
bounds-checked.

numba's cache is not invalidated by edits to this module: delete `__pycache__`.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, overload, register_model

# numba's annotations count `typing_context` as an argument.
intrinsic: Callable[..., Any] = extending.intrinsic

LANES = 8
"""The width of this module's `broadcast`, `load` and `load_broadcast`. See `make_vector_constructors`."""


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector{lanes}")
        self.lanes = lanes

    @property
    def llvm_type(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType(), self.lanes)


register_model(Vector)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, value_type.llvm_type)
)


def get_int32_vector_type(value: Any) -> ir.VectorType:
    """Returns the int32 vector type with the lane count of the LLVM `value`."""
    return ir.VectorType(ir.IntType(32), value.type.count)


def _find_vector_type(*value_types: Any) -> Any:
    return next((value_type for value_type in value_types if isinstance(value_type, Vector)), None)


def _broadcast_scalar(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Returns `value` unchanged if it is a vector, and broadcast to every lane if it is a scalar."""
    if value_type == vector:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(vector.llvm_type(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, get_int32_vector_type(first)(None))


def _broadcast_operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    pairs = zip(values, signature.args, strict=True)
    return [
        _broadcast_scalar(context, builder, value, value_type, signature.return_type)
        for value, value_type in pairs
    ]


def make_binary_intrinsic(emit: Callable[..., Any]) -> Any:
    """Returns an elementwise intrinsic whose IR is `emit(builder, left, right)`.

    One operand may be scalar.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_broadcast_operands(context, builder, signature, values))

    return intrinsic(
        lambda typing_context, left, right: (_find_vector_type(left, right)(left, right), codegen)
    )


def _overload_operator(operation: Callable[..., Any], instruction: str) -> None:
    apply = make_binary_intrinsic(
        lambda builder, *pair: getattr(builder, instruction)(*pair, flags=["contract"])
    )
    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if _find_vector_type(a, b) else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


def _make_select_emitter(comparison: str) -> Callable[..., Any]:
    def emit_select(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)

    return emit_select


def _call_llvm_intrinsic(builder: Any, name: str, value: Any) -> Any:
    function_type, symbol = ir.FunctionType(value.type, [value.type]), f"llvm.{name}.v{value.type.count}f32"
    return builder.call(get_or_insert_function(builder.module, function_type, symbol), [value])


def _make_reduction_intrinsic(combine: Callable[..., Any]) -> Any:
    """Returns an intrinsic that reduces all lanes with `combine`, and broadcasts the result."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (value,) = values
        distance = lanes = value.type.count
        while distance := distance // 2:
            shuffle_mask = get_int32_vector_type(value)([lane ^ distance for lane in range(lanes)])
            value = combine(builder, value, builder.shuffle_vector(value, value, shuffle_mask))
        return value

    return intrinsic(lambda typing_context, value: (value(value), codegen))


maximum = make_binary_intrinsic(_make_select_emitter(">"))
minimum = make_binary_intrinsic(_make_select_emitter("<"))
"""Both return the right operand in lanes where either operand is NaN."""
lane_maximum = _make_reduction_intrinsic(_make_select_emitter(">"))
lane_sum = _make_reduction_intrinsic(ir.IRBuilder.fadd)


@intrinsic
def select_greater(typing_context: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Returns `if_true` in the lanes where `left > right`, and `if_false` in the others."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, *choices = _broadcast_operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered(">", left, right), *choices)

    return _find_vector_type(left, right, if_true, if_false)(left, right, if_true, if_false), codegen


@intrinsic
def sqrt(typing_context: Any, value: Any) -> Any:
    return value(value), lambda context, builder, _, values: _call_llvm_intrinsic(builder, "sqrt", values[0])


@intrinsic
def exp(typing_context: Any, value: Any) -> Any:
    """Returns the exponential of `value` in [-87, 87], with a relative error under 1e-5."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        llvm_type, int_type = value.llvm_type, get_int32_vector_type(values[0])
        power = builder.fmul(values[0], llvm_type(1.442695041))
        integer_part = _call_llvm_intrinsic(builder, "rint", power)
        fraction, result = builder.fsub(power, integer_part), llvm_type(0.001339086)
        for coefficient in (0.009676032, 0.05550357, 0.2402211, 0.6931472, 1.0):
            product = builder.fmul(result, fraction, flags=["contract"])
            result = builder.fadd(product, llvm_type(coefficient), flags=["contract"])
        exponent = builder.shl(builder.fptosi(integer_part, int_type), int_type(23))
        return builder.bitcast(builder.add(builder.bitcast(result, int_type), exponent), llvm_type)

    return value(value), codegen


def _is_contiguous_float32(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


def _get_element_pointer(context: Any, builder: Any, signature: Any, values: Any, pointee_type: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), pointee_type.as_pointer())


class VectorConstructors(NamedTuple):
    """The intrinsics that create vectors. All other intrinsics take their width from their operands."""

    broadcast: Any
    """`broadcast(scalar)` sets every lane to `scalar`."""
    load: Any
    """`load(array, index)` loads consecutive elements, starting at `index`."""
    load_broadcast: Any
    """`load_broadcast(array, index)` sets every lane to the element at `index`."""


def make_vector_constructors(lanes: int) -> VectorConstructors:
    vector = Vector(lanes)

    def emit_broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast_operands(context, builder, signature, values)[0]

    def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_element_pointer(context, builder, signature, values, vector.llvm_type)
        return builder.load(pointer, align=4)

    def emit_load_broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = builder.load(_get_element_pointer(context, builder, signature, values, ir.FloatType()))
        return _broadcast_scalar(context, builder, element, types.float32, vector)

    def make_array_intrinsic(emit: Callable[..., Any]) -> Any:
        return intrinsic(
            lambda typing_context, array, index: (
                (vector(array, types.intp), emit) if _is_contiguous_float32(array) else None
            )
        )

    broadcast = intrinsic(lambda typing_context, scalar: (vector(scalar), emit_broadcast))
    return VectorConstructors(
        broadcast, make_array_intrinsic(emit_load), make_array_intrinsic(emit_load_broadcast)
    )


broadcast, load, load_broadcast = make_vector_constructors(LANES)


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_element_pointer(context, builder, signature, values, value.llvm_type)
        builder.store(values[2], pointer, align=4)

    return (types.void(array, types.intp, value), codegen) if _is_contiguous_float32(array) else None


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetches the element at `index` into the cache. `index` may be out of bounds."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _get_element_pointer(context, builder, signature, values, ir.IntType(8))
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        # Read access, moderate temporal locality, data cache.
        builder.call(function, [address, int32(0), int32(2), int32(1)])

    return types.void(array, types.intp), codegen
