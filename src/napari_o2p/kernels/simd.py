"""A vector of eight float32 for kernels, and the matrix product built on it.

LLVM lowers these vectors to whatever the processor has (AVX, SSE, NEON). Numba's own vectoriser
cannot keep a tile of sums in registers, which is what makes this faster: see
``benchmarks/vectors.py``. Each function's body is its NumPy equivalent, which runs when Python
calls it. In a kernel, nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from napari_o2p.kernels.compiling import kernel

LANES = 8
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_DENSE = object()  # in a signature, any C-contiguous float32 array
_FLOAT_BYTES = 4
_CACHE_LINE_BYTES = 64


class _Vector(types.Type):
    pass


vector = _Vector("float32x8")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Any) -> None:
        super().__init__(manager, value_type, _VECTOR)


def _compiles_to[F: Callable[..., Any]](
    emit: Callable[..., Any], result: Any, *parameters: Any
) -> Callable[[F], F]:
    """Return a decorator that lowers calls in kernels to ``emit(builder, *arguments)``.

    An array is passed to `emit` as the pointer to its data.
    """

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            context.make_array(value_type)(context, builder, value).data
            if expected is _DENSE
            else value
            for expected, value_type, value in zip(parameters, signature.args, values, strict=True)
        ]
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result is types.none else value

    def register_function(function: F) -> F:
        @wraps(function)
        def infer_type(*argument_types: Any) -> Any:
            pairs = list(zip(argument_types, parameters, strict=True))
            arrays = [value_type for value_type, expected in pairs if expected is _DENSE]
            if any(
                value_type.dtype != types.float32 or value_type.layout != "C"
                for value_type in arrays
            ):
                return None
            return result(
                *(value_type if expected is _DENSE else expected for value_type, expected in pairs)
            )

        type_callable(function)(lambda _: infer_type)
        lower_builtin(function, types.VarArg(types.Any))(lower_call)
        return function

    return register_function


def _get_address(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _call_intrinsic(builder: Any, name: str, result: Any, *values: Any, flag: str = "nnan") -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    function = builder.module.declare_intrinsic(f"llvm.{name}.v8f32", fnty=function_type)
    return builder.call(function, values, fastmath=(flag,))


def _compiles_to_intrinsic[F: Callable[..., Any]](
    name: str, operand_count: int
) -> Callable[[F], F]:
    def emit_intrinsic(builder: Any, *values: Any) -> Any:
        return _call_intrinsic(builder, name, _VECTOR, *values)

    return _compiles_to(emit_intrinsic, vector, *[vector] * operand_count)


def _emit_load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_get_address(builder, data, offset), align=4)


@_compiles_to(_emit_load, vector, _DENSE, types.intp)
def load(array: np.ndarray, offset: Any) -> Any:
    return array.flat[offset : offset + LANES]


def _emit_store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, _get_address(builder, data, offset), align=4)


@_compiles_to(_emit_store, types.none, _DENSE, types.intp, vector)
def store(array: np.ndarray, offset: Any, value: Any) -> Any:
    array.flat[offset : offset + LANES] = value


def _emit_copy(builder: Any, source: Any, start: Any, target: Any, offset: Any, count: Any) -> None:
    pointer = ir.IntType(8).as_pointer()
    target_bytes = builder.bitcast(builder.gep(target, [offset]), pointer)
    source_bytes = builder.bitcast(builder.gep(source, [start]), pointer)
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [pointer, pointer, count.type])
    builder.call(
        memcpy,
        [
            target_bytes,
            source_bytes,
            builder.mul(count, count.type(_FLOAT_BYTES)),
            ir.IntType(1)(0),
        ],
    )


@_compiles_to(_emit_copy, types.none, _DENSE, types.intp, _DENSE, types.intp, types.intp)
def copy_floats(
    source: np.ndarray, start: Any, target: np.ndarray, offset: Any, count: Any
) -> None:
    target.flat[offset : offset + count] = source.flat[start : start + count]


def _emit_splat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


@_compiles_to(_emit_splat, vector, types.float32)
def splat(number: Any) -> Any:
    return np.full(LANES, number, np.float32)


def _emit_lane_sum(builder: Any, value: Any) -> Any:
    zero = ir.FloatType()(0)
    return _call_intrinsic(builder, "vector.reduce.fadd", zero.type, zero, value, flag="reassoc")


@_compiles_to(_emit_lane_sum, types.float32, vector)
def sum_lanes(value: Any) -> Any:
    return value.sum()


@_compiles_to_intrinsic("maxnum", 2)
def maximum(left: Any, right: Any) -> Any:
    """Take the maximum by intrinsic: a comparison compiles to masked stores, slow on AMD."""
    return np.maximum(left, right)


@_compiles_to_intrinsic("minnum", 2)
def minimum(left: Any, right: Any) -> Any:
    return np.minimum(left, right)


@_compiles_to_intrinsic("fabs", 1)
def absolute(value: Any) -> Any:
    return np.abs(value)


@_compiles_to_intrinsic("sqrt", 1)
def square_root(value: Any) -> Any:
    return np.sqrt(value)


@_compiles_to(lambda builder, word: builder.ctpop(word), types.int64, types.int64)
def count_bits(word: Any) -> Any:
    """Count the set bits of a 64-bit word."""
    return (int(word) % 2**64).bit_count()


def _register_operator(symbol: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        return vector if left == vector and right == vector else None

    type_callable(symbol)(lambda _: infer_type)
    lower_builtin(symbol, _Vector, _Vector)(lambda _, builder, __, values: emit(builder, *values))


_register_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=("contract",)))
_register_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=("contract",)))
_register_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))
_register_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))


def round_up(size: int, multiple: int = 16) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple


def create_aligned_zeros(*shape: int) -> np.ndarray:
    """Allocate float32 zeros aligned to a cache line, so that no vector straddles two lines."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + _CACHE_LINE_BYTES // _FLOAT_BYTES, np.float32)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // _FLOAT_BYTES
    return buffer[offset : offset + size].reshape(shape)


@kernel
def multiply_matrices(
    left: np.ndarray, transposed: bool, right: np.ndarray, out: np.ndarray
) -> None:
    """Set ``out[:] = (left.T if transposed else left) @ right``, in tiles of 4 x 16.

    The shape of `out` must be a multiple of the tile's. Unlike BLAS, this takes no lock, so small
    products scale over threads. Pass `transposed` as a ``np.bool_``: Numba compiles another
    specialization for each literal.
    """
    row_count, column_count = out.shape
    depth = right.shape[0]
    k_stride, i_stride = (left.shape[1], 1) if transposed else (1, left.shape[1])
    flat = left.reshape(-1)
    for j in range(0, column_count, 16):
        for i in range(0, row_count, 4):
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0)
            for k in range(depth):
                low = load(right, k * column_count + j)
                high = load(right, k * column_count + j + 8)
                offset = i * i_stride + k * k_stride
                a = splat(flat[np.uintp(offset)])
                b = splat(flat[np.uintp(offset + i_stride)])
                c = splat(flat[np.uintp(offset + 2 * i_stride)])
                d = splat(flat[np.uintp(offset + 3 * i_stride)])
                a0, a1, b0, b1 = a0 + a * low, a1 + a * high, b0 + b * low, b1 + b * high
                c0, c1, d0, d1 = c0 + c * low, c1 + c * high, d0 + d * low, d1 + d * high
            offset = i * column_count + j
            store(out, offset, a0), store(out, offset + 8, a1)
            store(out, offset + column_count, b0), store(out, offset + column_count + 8, b1)
            store(out, offset + 2 * column_count, c0), store(out, offset + 2 * column_count + 8, c1)
            store(out, offset + 3 * column_count, d0), store(out, offset + 3 * column_count + 8, d1)


@kernel
def add_products(rows: np.ndarray, size: int, product: np.ndarray, triangle: np.ndarray) -> None:
    """Add the upper triangle of ``(rows.T @ rows)[:size, :size]`` to the packed `triangle`.

    `product` is scratch space.
    """
    multiply_matrices(rows, np.bool_(True), rows, product[: (size + 3) & -4])
    offset = 0
    for i in range(size):
        source, target = product[i, i:], triangle[offset:]
        for j in range(size - i):
            target[j] += source[j]
        offset += size - i
