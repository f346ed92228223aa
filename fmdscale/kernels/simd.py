"""A vector of 16 float32 lanes for numba kernels. LLVM lowers it to AVX-512, AVX2, SSE or NEON.

Vectors take ``+ - * /`` with vectors and scalars, and ``abs``. Loads and stores address a
C-contiguous float32 array by flat index, and check no bounds.
"""

# An intrinsic's arguments are numba types here and values where it is called: no annotation fits both.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from fmdscale.kernels.jit import inline

intrinsic: Any = extending.intrinsic

LANES = 16
HALF = LANES // 2

Vector: TypeAlias = Any
Eight: TypeAlias = Any  # a tuple of eight vectors

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALF_FLOATS = ir.VectorType(ir.FloatType(), HALF)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _FLOATS)


def _shuffled(builder, left, right, lanes):
    order = list(lanes)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _repeated(builder, scalar):
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return _shuffled(builder, builder.insert_element(blank, scalar, _INT(0)), blank, [0] * LANES)


def _as_vectors(context, builder, signature, values):
    return [
        value if kind == _vector else _repeated(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _address(context, builder, signature, values, pointee):
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), pointee.as_pointer())


def _is_buffer(array):
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic
def splat(_, value):
    """The scalar in every lane."""
    return _vector(value), lambda *call: _as_vectors(*call)[0]


@intrinsic
def load(_, array, index):
    """16 consecutive values."""

    def emit(context, builder, signature, values):
        return builder.load(_address(context, builder, signature, values, _FLOATS), align=4)

    return (_vector(array, types.intp), emit) if _is_buffer(array) else None


@intrinsic
def store(_, array, index, vector):
    """Write 16 consecutive values."""

    def emit(context, builder, signature, values):
        builder.store(values[2], _address(context, builder, signature, values, _FLOATS), align=4)

    return (types.void(array, types.intp, _vector), emit) if _is_buffer(array) else None


@intrinsic
def load_halves(_, array, low, high):
    """Eight values from each of two places."""

    def emit(context, builder, signature, values):
        places = [_address(context, builder, signature, (values[0], at), _HALF_FLOATS) for at in values[1:]]
        return _shuffled(builder, builder.load(places[0], align=4), builder.load(places[1], align=4), range(LANES))

    return (_vector(array, types.intp, types.intp), emit) if _is_buffer(array) else None


def _half_writer(accumulate: bool) -> Any:
    @intrinsic
    def write(_, array, low, high, vector):
        def emit(context, builder, signature, values):
            for at, first in zip(values[1:3], (0, HALF), strict=True):
                place = _address(context, builder, signature, (values[0], at), _HALF_FLOATS)
                half = _shuffled(builder, values[3], values[3], range(first, first + HALF))
                if accumulate:
                    half = builder.fadd(builder.load(place, align=4), half)
                builder.store(half, place, align=4)

        return (types.void(array, types.intp, types.intp, _vector), emit) if _is_buffer(array) else None

    return write


store_halves = _half_writer(accumulate=False)
add_halves = _half_writer(accumulate=True)


def _lanewise(build) -> Any:
    @intrinsic
    def operation(_, left, right):
        return _vector(left, right), lambda *call: build(call[1], *_as_vectors(*call))

    return operation


def _llvm_call(builder, name, values, flags=()):
    shape = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
    function = cgutils.get_or_insert_function(builder.module, shape, f"llvm.{name}.v16f32")
    return builder.call(function, values, fastmath=flags)


def _define_operator(symbol, instruction):
    operation = _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))

    def choose(left, right):
        return (lambda left, right: operation(left, right)) if _vector in (left, right) else None

    for form in (symbol, f"i{symbol}"):
        overload(getattr(operator, form), jit_options={"forceinline": True})(choose)


for _symbol, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(_symbol, _instruction)

# `minimum` takes no NaN. Written as a comparison, it becomes a masked store where it updates memory,
# which makes block matching four times slower on AMD CPUs without AVX-512.
minimum = _lanewise(lambda builder, x, y: _llvm_call(builder, "minnum", [x, y], ("nnan", "nsz")))
maximum = _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


def _llvm_function(name: str) -> Any:
    @intrinsic
    def operation(_, vector):
        return _vector(_vector), lambda context, builder, signature, values: _llvm_call(builder, name, values)

    return operation


sqrt = _llvm_function("sqrt")
_magnitude = _llvm_function("fabs")


@overload(abs, jit_options={"forceinline": True})
def _abs(vector):
    return (lambda vector: _magnitude(vector)) if vector == _vector else None


@intrinsic
def where_greater(_, left, right, then, otherwise):
    """``then`` in the lanes where ``left > right``, and ``otherwise`` in the rest."""

    def emit(context, builder, signature, values):
        x, y, yes, no = _as_vectors(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered(">", x, y), yes, no)

    return _vector(left, right, then, otherwise), emit


@intrinsic
def tag(_, vector, label, mask):
    """Put an integer into each lane's low bits, so that it travels through min and max."""

    def emit(context, builder, signature, values):
        kept = builder.and_(builder.bitcast(values[0], _INTS), _repeated(builder, builder.not_(values[2])))
        return builder.bitcast(builder.or_(kept, _repeated(builder, values[1])), _FLOATS)

    return _vector(_vector, types.int32, types.int32), emit


@intrinsic
def total(_, vector):
    """The sum of the lanes, in a fixed order."""

    def emit(context, builder, signature, values):
        sums = values[0]
        for step in (8, 4, 2, 1):
            sums = builder.fadd(sums, _shuffled(builder, sums, sums, (i ^ step for i in range(LANES))))
        return builder.extract_element(sums, _INT(0))

    return types.float32(_vector), emit


def shuffle(lanes: Sequence[int]) -> Any:
    """A function of two vectors that picks these of their 32 lanes."""
    return _lanewise(lambda builder, x, y: _shuffled(builder, x, y, lanes))


def _exchange(step: int) -> Any:
    """One round of a transpose: two vectors trade their alternate runs of ``step`` lanes."""
    first = shuffle([i + (LANES - step if i & step else 0) for i in range(LANES)])
    second = shuffle([i + (LANES if i & step else step) for i in range(LANES)])
    return inline(lambda x, y: (first(x, y), second(x, y)))


_exchange_1, _exchange_2, _exchange_4 = _exchange(1), _exchange(2), _exchange(4)


@inline
def transpose(rows: Eight) -> Eight:
    """Transpose the two 8x8 blocks that eight vectors hold side by side."""
    a, b, c, d, e, f, g, h = rows
    (a, b), (c, d), (e, f), (g, h) = (
        _exchange_1(a, b),
        _exchange_1(c, d),
        _exchange_1(e, f),
        _exchange_1(g, h),
    )
    (a, c), (b, d), (e, g), (f, h) = (
        _exchange_2(a, c),
        _exchange_2(b, d),
        _exchange_2(e, g),
        _exchange_2(f, h),
    )
    (a, e), (b, f), (c, g), (d, h) = (
        _exchange_4(a, e),
        _exchange_4(b, f),
        _exchange_4(c, g),
        _exchange_4(d, h),
    )
    return a, b, c, d, e, f, g, h


@inline
def load_eight(array, start, stride):
    """Eight vectors, ``stride`` apart."""
    return (
        load(array, start),
        load(array, start + stride),
        load(array, start + 2 * stride),
        load(array, start + 3 * stride),
        load(array, start + 4 * stride),
        load(array, start + 5 * stride),
        load(array, start + 6 * stride),
        load(array, start + 7 * stride),
    )


@inline
def store_eight(array, start, stride, vectors):
    """Write eight vectors, ``stride`` apart."""
    for i in range(8):
        store(array, start + i * stride, vectors[i])


@inline
def load_eight_halves(array, low, high):
    """Two runs of 64 values, side by side in eight vectors."""
    return (
        load_halves(array, low, high),
        load_halves(array, low + 8, high + 8),
        load_halves(array, low + 16, high + 16),
        load_halves(array, low + 24, high + 24),
        load_halves(array, low + 32, high + 32),
        load_halves(array, low + 40, high + 40),
        load_halves(array, low + 48, high + 48),
        load_halves(array, low + 56, high + 56),
    )


@inline
def aligned_zeros(size):
    """A flat buffer that starts on a cache line, so that no vector straddles two."""
    buffer = np.zeros(size + LANES, np.float32)
    skip = (-np.intp(buffer.ctypes.data) // 4) % LANES
    return buffer[skip : skip + size]
