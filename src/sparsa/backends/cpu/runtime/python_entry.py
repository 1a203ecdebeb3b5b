"""The one native function through which Python calls every program. It is a host of the C calling convention."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sparsa import heuristics
from sparsa.backends.cpu.runtime import allocator, interpreter
from sparsa.backends.cpu.runtime import calling_convention as c
from sparsa.backends.cpu.runtime.failures import STATUS_WORDS, is_null
from sparsa.backends.cpu.runtime.threads import nanoseconds
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    ZERO,
    Call,
    Expression,
    Global,
    Symbol,
    Value,
    as_index,
    call,
    cast,
    equal,
    minimum,
    not_equal,
    offset,
    reinterpret,
    select,
    typed,
)
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, INT32, INT64, UINT8, UINT32, VOID, Type

ENTRY = "sparsa_entry"  # METH_FASTCALL, with the program's address as its `self`

# The words that follow those of the convention's host. The thread state is null while the GIL is held.
_THREAD, _DEADLINE, _RESULT, _ARGUMENTS, _HOST_WORDS = range(c.HOST_WORDS, c.HOST_WORDS + 5)
_ARGUMENTS_ON_THE_STACK = 256
_WORDS = INDEX.pointer


def define_entry(builder: Builder) -> None:
    for define in _define_describe, _define_to_object, _define_to_tuple, _define_gil, _define_results, _define_entry:
        define(builder)


def _python(name: str) -> Expression:
    return Global(ADDRESS, f"sparsa_{name}")


def _field(builder: Builder, owner: Expression, byte: int, type: Type) -> Expression:
    return builder.let(cast(offset(owner, byte), type.pointer)[0], "field")


def _has_raised() -> Expression:
    return ~is_null(call("PyErr_Occurred", ADDRESS))


def _release(builder: Builder, reference: Expression) -> None:
    builder.evaluate(call("Py_DecRef", VOID, reference))


def _define_describe(builder: Builder) -> None:
    """Fills in the value for an object. Only exact types count, so that no Python code runs."""
    given, value = Symbol(ADDRESS, "object"), Symbol(_WORDS, "value")

    def store(*words: tuple[int, Value]) -> None:
        for word, content in words:
            content = typed(content, INDEX)
            builder.store(value, word, (reinterpret if content.type == FLOAT64 else cast)(content, INDEX))

    with builder.function("describe", [given, value]):
        kind = _field(builder, given, interpreter.TYPE, ADDRESS)
        store((c.TYPE, c.OPAQUE), (c.DATA, given), (c.STRIDES, 0))
        with builder.when(equal(kind, _python("ndarray"))):
            flags, dtype = (
                _field(builder, given, interpreter.FLAGS, INT32),
                _field(builder, given, interpreter.DTYPE, ADDRESS),
            )
            number = minimum(_field(builder, dtype, interpreter.TYPE_NUMBER, UINT32), interpreter.TYPE_NUMBERS - 1)
            is_native = not_equal(_field(builder, dtype, interpreter.BYTE_ORDER, UINT8), ord(">"))
            with builder.when(is_native):
                data, shape, strides = (
                    _field(builder, given, byte, INDEX)
                    for byte in (interpreter.DATA, interpreter.SHAPE, interpreter.STRIDES)
                )
                store(
                    (c.TYPE, cast(_python("array_types"), _WORDS)[as_index(number)]), (c.DATA, data), (c.SHAPE, shape)
                )
                store((c.RANK, _field(builder, given, interpreter.RANK, INT32)))
                store((c.STRIDES, select(equal(flags & interpreter.C_CONTIGUOUS, 0), strides, 0)))
                store((c.FLAGS, select(equal(flags & interpreter.WRITEABLE, 0), ZERO, c.WRITABLE)))
            builder.finish()
        with builder.when(equal(given, _python("none"))):
            store((c.TYPE, c.NOTHING))
        with builder.when(equal(kind, _python("complex"))):
            parts = [call(f"PyComplex_{part}AsDouble", FLOAT64, given) for part in ("Real", "Imag")]
            store((c.TYPE, c.COMPLEX), (c.SHAPE, parts[0]), (c.STRIDES, parts[1]))
        with builder.when(equal(kind, _python("float"))):
            store((c.TYPE, c.REAL), (c.SHAPE, call("PyFloat_AsDouble", FLOAT64, given)))
        with builder.when(equal(kind, _python("int")) | equal(kind, _python("bool"))):
            signed = builder.let(call("PyLong_AsLongLong", INT64, given))
            with builder.when(~_has_raised()):
                store((c.TYPE, c.INTEGER), (c.DATA, signed), (c.SHAPE, cast(signed, FLOAT64)))
                builder.finish()
            for type, word, convert, result in (
                (c.REAL, c.SHAPE, "Double", FLOAT64),
                (c.UNSIGNED, c.DATA, "UnsignedLongLong", INT64),
            ):
                builder.evaluate(call("PyErr_Clear", VOID))
                converted = builder.let(call(f"PyLong_As{convert}", result, given))
                with builder.when(~_has_raised()):
                    store((c.TYPE, type), (word, converted))
            builder.evaluate(call("PyErr_Clear", VOID))


def _define_to_object(builder: Builder) -> None:
    """A new reference, or null. An array gives its buffer back to the pool when its last view is gone.

    Python may keep what it is given, in a traceback if nowhere else, so it gets a copy of what is only lent.
    """
    host, value = Symbol(_WORDS, "host"), Symbol(_WORDS, "value")
    with builder.function("to_object", [host, value], ADDRESS):
        type, rank, data, shape = (builder.let(value[word]) for word in (c.TYPE, c.RANK, c.DATA, c.SHAPE))
        with builder.when(equal(type, c.INTEGER)):
            builder.finish(call("PyLong_FromLongLong", ADDRESS, data))
        with builder.when(equal(type, c.SIZES)):
            sizes = builder.let(call("PyTuple_New", ADDRESS, rank))
            with builder.loop(0, select(is_null(sizes), 0, rank)) as axis:
                size = call("PyLong_FromLongLong", ADDRESS, cast(shape, _WORDS)[axis])
                builder.evaluate(call("PyTuple_SetItem", INT32, sizes, axis, size))
            builder.finish(sizes)
        made = builder.variable(_python("none"), "made")
        with builder.when(equal(type, c.ARGUMENT)):
            builder.assign(made, cast(host[_ARGUMENTS], ADDRESS.pointer)[data])
        with builder.when(type >= c.FIRST_ARRAY_TYPE):
            builder.assign(made, cast(_python("dtypes"), ADDRESS.pointer)[type])
        builder.evaluate(call("Py_IncRef", VOID, made))
        with builder.when(type < c.FIRST_ARRAY_TYPE):
            builder.finish(made)
        layout = cast(rank, INT32), shape, NULL, data, typed(interpreter.WRITEABLE, INT32), NULL
        array = builder.let(call("PyArray_NewFromDescr", ADDRESS, _python("ndarray"), made, *layout))
        with builder.when(equal(value[c.FLAGS] & c.OWNED, 0) & ~is_null(array)):
            copied = builder.let(call("PyArray_NewCopy", ADDRESS, array, typed(0, INT32)))
            _release(builder, array)
            builder.finish(copied)
        with builder.when(~is_null(array)):
            owner = call("PyCapsule_New", ADDRESS, data, NULL, Global(ADDRESS, allocator.RELEASE_CAPSULE))
            builder.evaluate(call("PyArray_SetBaseObject", INT32, array, owner))
        builder.finish(array)


def _define_to_tuple(builder: Builder) -> None:
    host, values, count = Symbol(_WORDS, "host"), Symbol(_WORDS, "values"), Symbol(INDEX, "count")
    with builder.function("to_tuple", [host, values, count], ADDRESS):
        items = builder.let(call("PyTuple_New", ADDRESS, count))
        with builder.loop(0, select(is_null(items), 0, count)) as place:
            item = call("to_object", ADDRESS, host, offset(values, place * c.VALUE_WORDS))
            builder.evaluate(call("PyTuple_SetItem", INT32, items, place, item))
        with builder.when(_has_raised()):
            _release(builder, items)
            builder.finish(NULL)
        builder.finish(items)


def _define_gil(builder: Builder) -> None:
    host = Symbol(_WORDS, "host")
    with builder.function("detach", [host]), builder.when(equal(host[_THREAD], 0)):
        builder.store(host, _THREAD, call("PyEval_SaveThread", INDEX))
    with builder.function("attach", [host]), builder.when(not_equal(host[_THREAD], 0)):
        builder.evaluate(call("PyEval_RestoreThread", VOID, host[_THREAD]))
        builder.store(host, _THREAD, 0)
    # Most polls only read the clock, since taking the GIL can mean a long wait.
    with builder.function("poll", [host], INDEX):
        now, has_raised = nanoseconds(builder), builder.variable(0, "has_raised")
        with builder.when(now >= host[_DEADLINE]):
            with builder.when(not_equal(host[_DEADLINE], 0)), _with_gil(builder, host):
                builder.assign(has_raised, as_index(call("PyErr_CheckSignals", INT32)))
            builder.store(host, _DEADLINE, now + heuristics.NANOSECONDS_BETWEEN_SIGNALS)
        builder.finish(has_raised)


@contextmanager
def _with_gil(builder: Builder, host: Expression) -> Iterator[None]:
    was_detached = builder.let(not_equal(host[_THREAD], 0), "was_detached")
    builder.evaluate(call("attach", VOID, host))
    yield
    with builder.when(was_detached):
        builder.evaluate(call("detach", VOID, host))


def _define_results(builder: Builder) -> None:
    host, values, count = Symbol(_WORDS, "host"), Symbol(_WORDS, "values"), Symbol(INDEX, "count")
    with builder.function("give", [host, values, count]):  # one result as it is, and any other number as a tuple
        builder.evaluate(call("attach", VOID, host))
        builder.branch(
            equal(count, 1),
            lambda: builder.store(host, _RESULT, cast(call("to_object", ADDRESS, host, values), INDEX)),
            lambda: builder.store(host, _RESULT, cast(call("to_tuple", ADDRESS, host, values, count), INDEX)),
        )
    function, returned, wanted = Symbol(INDEX, "function"), Symbol(_WORDS, "returned"), Symbol(INDEX, "wanted")
    with builder.function("call_back", [host, function, values, count, returned, wanted], INDEX):
        answer = builder.variable(NULL, "answer")
        with _with_gil(builder, host):
            given = builder.let(call("to_tuple", ADDRESS, host, values, count))
            with builder.when(~is_null(given)):
                builder.assign(answer, call("PyObject_CallOneArg", ADDRESS, cast(function, ADDRESS), given))
                _release(builder, given)
            with builder.loop(0, select(is_null(answer), 0, wanted)) as place:
                item = call("PyTuple_GetItem", ADDRESS, answer, place)
                builder.evaluate(call("describe", VOID, item, offset(returned, place * c.VALUE_WORDS)))
            _release(builder, answer)
        builder.finish(as_index(is_null(answer)))


def _define_entry(builder: Builder) -> None:
    """It gives None if the program declines."""
    program, arguments, count = Symbol(ADDRESS, "program"), Symbol(ADDRESS.pointer, "arguments"), Symbol(INDEX, "count")
    with builder.function(ENTRY, [program, arguments, count], ADDRESS, exported=True):
        values = builder.variable(builder.local(INDEX, _ARGUMENTS_ON_THE_STACK * c.VALUE_WORDS), "values")
        with builder.when(count > _ARGUMENTS_ON_THE_STACK):
            builder.assign(values, cast(call("malloc", ADDRESS, count * c.VALUE_WORDS * INDEX.size), _WORDS))
            with builder.when(is_null(values)):
                builder.finish(call("PyErr_NoMemory", ADDRESS))
        with builder.loop(0, count) as place:
            builder.evaluate(call("describe", VOID, arguments[place], offset(values, place * c.VALUE_WORDS)))
        host = builder.local(INDEX, _HOST_WORDS, "host")
        for word, name in (c.GIVE, "give"), (c.CALL_BACK, "call_back"), (c.DETACH, "detach"), (c.POLL, "poll"):
            builder.store(host, word, cast(Global(ADDRESS, name), INDEX))
        for word, content in (_THREAD, ZERO), (_DEADLINE, ZERO), (_ARGUMENTS, cast(arguments, INDEX)):
            builder.store(host, word, content)
        outcome = builder.let(Call(INDEX, call("PyLong_AsVoidPtr", ADDRESS, program), (values, count, host)))
        with builder.when(count > _ARGUMENTS_ON_THE_STACK):
            builder.evaluate(call("free", VOID, cast(values, ADDRESS)))
        with builder.when(equal(outcome, c.DONE)):
            builder.finish(cast(host[_RESULT], ADDRESS))
        builder.evaluate(call("attach", VOID, host))
        with builder.when(equal(outcome, c.DECLINED)):
            builder.evaluate(call("Py_IncRef", VOID, _python("none")))
            builder.finish(_python("none"))
        with builder.when(not_equal(host[c.STATUS], 0)):
            status = builder.let(call("PyBytes_FromStringAndSize", ADDRESS, offset(host, c.STATUS), 8 * STATUS_WORDS))
            builder.evaluate(call("PyObject_CallOneArg", ADDRESS, _python("raise"), status))
            _release(builder, status)
        builder.finish(NULL)
