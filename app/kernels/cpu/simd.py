"""A vector type and raw pointers for Numba kernels.

Vectors are explicit and fast-math is off, so a sum's order is the order written. That is what
makes a row's result independent of its neighbours. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from .target import LANES

# These exist only inside compiled code, where mypy cannot follow.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Value: TypeAlias = Any
Builder: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    """Numba's type for one vector of floats."""

    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """That type's representation in LLVM."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR, FLOAT, INT, VOID = _VectorType(f"float32x{LANES}"), types.float32, types.int64, types.void
FLOAT_POINTER, SHORT_POINTER = types.CPointer(FLOAT), types.CPointer(types.int16)
INT_POINTER, LONG_POINTER = types.CPointer(types.int32), types.CPointer(INT)


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, numba.njit(function, **options))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Let kernels call `emit(builder, *values)` as a function of the values, with these types."""

    def define(emit: Callable[..., Value], name: Any = None) -> Any:
        name = name or emit
        members = {"key": name, "cases": [result(*parameters)]}
        infer_global(name, types.Function(type("Template", (ConcreteTemplate,), members)))

        @lower_builtin(name, *parameters)
        def lower(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
            value = emit(builder, *values)
            return context.get_dummy_value() if result == VOID else value

        return name

    return define


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def shuffle(builder: Builder, first: Value, second: Value, picks: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def read(builder: Builder, pointer: Value, index: Value, kind: Any) -> Value:
    """A value of any type from `pointer[index]`, however it is aligned."""
    address = builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())
    return builder.load(address, align=1)


def write(builder: Builder, pointer: Value, index: Value, value: Value) -> None:
    address = builder.bitcast(builder.gep(pointer, [index]), value.type.as_pointer())
    builder.store(value, address, align=1)


def _pointer_to(kind: Any, element: Any) -> Any:
    return primitive(kind, INT)(lambda builder, at: builder.inttoptr(at, element.as_pointer()))


def _lanewise(name: str, arity: int = 1) -> Any:
    def emit(builder: Builder, *values: Value) -> Value:
        return call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, *values)

    return primitive(VECTOR, *[VECTOR] * arity)(emit)


floats_at = _pointer_to(FLOAT_POINTER, F32)
shorts_at = _pointer_to(SHORT_POINTER, I16)
ints_at = _pointer_to(INT_POINTER, I32)
longs_at = _pointer_to(LONG_POINTER, I64)
absolute, rounded, fma = _lanewise("fabs"), _lanewise("rint"), _lanewise("fmuladd", 3)

for _operator, _emit in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    cast(Any, primitive(VECTOR, VECTOR, VECTOR))(_emit, _operator)


@primitive(VECTOR, FLOAT)
def splat(builder: Builder, scalar: Value) -> Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * LANES)


@primitive(VECTOR, FLOAT_POINTER, INT)
def load(builder: Builder, pointer: Value, index: Value) -> Value:
    return read(builder, pointer, index, FLOATS)


@primitive(VOID, FLOAT_POINTER, INT, VECTOR)
def store(builder: Builder, pointer: Value, index: Value, vector: Value) -> None:
    write(builder, pointer, index, vector)


@primitive(VOID, FLOAT_POINTER, INT, VECTOR)
def stream(builder: Builder, pointer: Value, index: Value, vector: Value) -> None:
    """Store at an aligned address past the caches, which spares reading the line first."""
    address = builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer())
    hint = builder.module.add_metadata([I32(1)])
    builder.store(vector, address, align=4 * LANES).set_metadata("nontemporal", hint)


@primitive(VOID, SHORT_POINTER, INT, VECTOR)
def store_shorts(builder: Builder, pointer: Value, index: Value, vector: Value) -> None:
    whole = builder.fptosi(rounded(builder, vector), INTS)
    write(builder, pointer, index, builder.trunc(whole, ir.VectorType(I16, LANES)))


@primitive(VECTOR, VECTOR, INT)
def first_lanes(builder: Builder, vector: Value, count: Value) -> Value:
    """The vector with zeros from lane `count` on."""
    limit = splat(builder, builder.trunc(count, I32))
    inside = builder.icmp_signed("<", INTS(list(range(LANES))), limit)
    return builder.select(inside, vector, FLOATS(None))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_less(builder: Builder, left: Value, right: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@primitive(VECTOR, VECTOR, VECTOR)
def larger(builder: Builder, left: Value, right: Value) -> Value:
    """The maximum; `left` where either is NaN."""
    return if_less(builder, left, right, right, left)


@primitive(VECTOR, VECTOR)
def power_of_two(builder: Builder, exponents: Value) -> Value:
    biased = builder.add(builder.fptosi(exponents, INTS), INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, INTS([23] * LANES)), FLOATS)


def _reduction(combine: Callable[[Builder, Value, Value], Value]) -> Any:
    def emit(builder: Builder, vector: Value) -> Value:
        for step in range(LANES.bit_length() - 1):
            partners = [lane ^ (1 << step) for lane in range(LANES)]
            vector = combine(builder, vector, shuffle(builder, vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return primitive(FLOAT, VECTOR)(emit)


lane_sum, lane_max = _reduction(ir.IRBuilder.fadd), _reduction(larger)
first_lane = primitive(FLOAT, VECTOR)(lambda builder, x: builder.extract_element(x, I32(0)))


@primitive(VOID, INT)
def prefetch(builder: Builder, address: Value) -> None:
    """Fetch a line into the second-level cache, which has more misses in flight than the first."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@primitive(INT, INT, INT)
def fetch_add(builder: Builder, address: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")
