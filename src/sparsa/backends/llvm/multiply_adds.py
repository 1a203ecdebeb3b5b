"""Chooses the fused multiply-adds of a CPU's code, so that its bits do not depend on how far LLVM optimizes it."""

import collections
import re
from typing import NamedTuple

from sparsa.backends.llvm.writer import Writer

_FLAG = " contract "
_OPERAND = r"(<[^>]*>|[^ ,]+)"
_ARITHMETIC = re.compile(rf"(%\w+) = (fmul|fadd|fsub|fneg) (?:contract )?(<[^>]*>|\w+) {_OPERAND}(?:, {_OPERAND})?")
_REGISTER = re.compile(r"%v\d+")


class _Product(NamedTuple):
    left: str
    right: str
    is_negated: bool
    lines: tuple[int, ...]


def _has_instruction(writer: Writer) -> bool:
    target = writer.target
    return not target.triple.startswith("x86") or (target.vector_bytes > 16 and "-fma," not in f"{target.features},")


def fuse_multiply_adds(writer: Writer) -> None:
    """Replaces each `contract` flag by a decision. A product is fused into a sum if that is its only use.

    A sum of two products rounds both, so that equal ones cancel.
    """
    lines = writer.lines
    numbers = [number for number, line in enumerate(lines) if _FLAG in line or " = fneg " in line]
    may_fuse = _has_instruction(writer) and 0 < sum(" = fmul " in lines[number] for number in numbers) < len(numbers)
    mentions = collections.Counter(_REGISTER.findall(" ".join(lines)) if may_fuse else ())
    products: dict[str, _Product] = {}
    for number in numbers:
        match = _ARITHMETIC.fullmatch(lines[number])
        assert match is not None
        name, operation, type, left, right = match.groups()
        lines[number] = lines[number].replace(_FLAG, " ")
        if operation == "fmul":
            if mentions[name] == 2:
                products[name] = _Product(left, right, False, (number,))
        elif operation == "fneg":
            if (product := products.get(left)) and mentions[name] == 2:
                products[name] = product._replace(is_negated=not product.is_negated, lines=(*product.lines, number))
        elif (left in products) != (right in products):
            product, addend = (products[left], right) if left in products else (products[right], left)
            operands, subtracts = [product.left, product.right, addend], operation == "fsub"
            negated = [0] * (product.is_negated != (subtracts and right in products))
            negated += [2] * (subtracts and left in products)
            steps = [f"{name}.{place} = fneg {type} {operands[place]}" for place in negated]
            named = (f"{name}.{place}" if place in negated else own for place, own in enumerate(operands))
            steps.append(f"{name} = call {type} @{_declare(writer, type)}({', '.join(f'{type} {n}' for n in named)})")
            lines[number] = "\n".join(steps)
            for unused in product.lines:
                lines[unused] = ""


def _declare(writer: Writer, type: str) -> str:
    lanes = f"v{type[1:].partition(' ')[0]}" if type.startswith("<") else ""
    name = f"llvm.fma.{lanes}f{32 if 'float' in type else 64}"
    writer.declarations[name] = f"declare {type} @{name}({type}, {type}, {type})"
    return name
