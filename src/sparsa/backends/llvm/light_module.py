"""A whole program as LLVM text for light optimization. It counts its work, and better code can take its place."""

import re
from collections.abc import Sequence

from sparsa.backends.llvm.module import Definitions, signature
from sparsa.backends.llvm.operations import WORK_MARK

# Its words: the work so far, the work at which to ask for better code, what any call counts for, and whom to ask.
STATE = "sparsa_light"
WORK, LIMIT, LEAST_WORK, CALLBACK, ARGUMENT = range(STATE_WORDS := 5)
SLOTS = "sparsa_slots"  # for each forwarded function, null or the address to which it passes its calls
CLOCK = "sparsa_count_time"  # (a time that it gave, or zero) -> the time; it counts what lies between as work
_BODY = re.compile(r"(\A.*\nentry:\n(?:%\w+ = alloca .*\n)*)")  # what comes before a function's first instruction


def _word(number: int) -> str:
    return f"ptr getelementptr (i64, ptr @{STATE}, i64 {number})"


# It asks again at ever longer intervals, since a forked child lacks the thread that was answering.
_COUNT_WORK = f"""define internal void @count_work(i64 %elements) nounwind {{
%before = load volatile i64, {_word(WORK)}
%least = load i64, {_word(LEAST_WORK)}
%more = add i64 %elements, %least
%work = add i64 %before, %more
store volatile i64 %work, {_word(WORK)}
%limit = load volatile i64, {_word(LIMIT)}
%is_hot = icmp uge i64 %work, %limit
br i1 %is_hot, label %hot, label %done
hot:
%later = mul i64 %work, 8
store volatile i64 %later, {_word(LIMIT)}
%callback = load ptr, {_word(CALLBACK)}
%argument = load ptr, {_word(ARGUMENT)}
call void %callback(ptr %argument)
br label %done
done:
ret void
}}"""


def light_text(definitions: Definitions, forwarded: Sequence[str]) -> str:
    """The first of the `forwarded` functions is the entry. The definitions must have a `CLOCK`."""
    texts = dict(definitions.functions)
    for slot, name in enumerate(forwarded):
        result, _, parameters = signature(texts[name])
        named, returned = ("", "void") if result == "void" else ("%result = ", f"{result} %result")
        forwarding = f"""%best = load volatile ptr, ptr getelementptr (ptr, ptr @{SLOTS}, i64 {slot}), align 8
%has_best = icmp ne ptr %best, null
br i1 %has_best, label %forward, label %light
forward:
{named}call {result} %best({parameters})
ret {returned}
light:
"""
        start, body = _BODY.split(texts[name], 1)[1:]
        if not slot:
            body = body.replace(WORK_MARK, "call void @count_work")
            body = body.replace("\nret i64 0\n", f"\ncall i64 @{CLOCK}(i64 %began)\nret i64 0\n")  # after a success
            body = f"%began = call i64 @{CLOCK}(i64 0)\n{body}"
        texts[name] = start + forwarding + body
    texts[SLOTS] = f"@{SLOTS} = global [{len(forwarded)} x ptr] zeroinitializer, align 8"
    texts[STATE] = f"@{STATE} = global [{STATE_WORDS} x i64] zeroinitializer, align 8"
    return definitions.text(texts | {"count_work": _COUNT_WORK})
