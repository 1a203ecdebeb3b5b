"""Calls elementwise functions the way that lowering does."""

import numpy as np
from compiler.loop.harness import mapping

from sparsa.compiler.loop.loop_expressions import cast
from sparsa.compiler.loop.types import arithmetic_type, type_of
from sparsa.compiler.notation.functions import FUNCTIONS


def result_dtype(name, *dtypes):
    return FUNCTIONS[name].signature(*map(np.dtype, dtypes))[1]


def calling(name, dtypes, width):
    function = FUNCTIONS[name]
    wanted, result = function.signature(*map(np.dtype, dtypes))

    def formula(builder, *operands):
        types = map(type_of, wanted)
        value = function.emit(
            builder, *(builder.let(cast(cast(x, type), arithmetic_type(type))) for x, type in zip(operands, types))
        )
        assert value.type == arithmetic_type(type_of(result))
        return cast(value, type_of(result))

    return mapping(formula, dtypes, result, width)
