"""Instructions that kernels need and Numba does not offer."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    """`prefetch(array, offset)` starts loading the byte at `offset` into the CPU's cache."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [arguments[1]])
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        # The constants mean: for reading, with the highest locality, into the data cache.
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return numba.void(array, numba.int64), build


def _pick(context: Any, condition: Any, yes: Any, no: Any) -> Any:
    """`pick(condition, yes, no)` selects without a branch, which a search would mispredict."""

    def build(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        choice = builder.select(*arguments)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    kind = context.unify_pairs(yes, no)
    return kind(numba.boolean, kind, kind), build


def _keep_scalar(_: Any) -> Any:
    """`keep_scalar()` stops a loop from being vectorised: a short one, or one that would gather."""

    def build(_: Any, builder: Any, __: Any, ___: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return numba.void(), build


keep_scalar: Callable[[], None] = intrinsic(_keep_scalar)
prefetch: Callable[[Any, int], None] = intrinsic(_prefetch)
pick: Callable[[Any, Any, Any], Any] = intrinsic(_pick)
