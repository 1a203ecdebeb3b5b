"""The header of a library for C. Its names and numbers are promises."""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.backends.llvm.target import Target
from sparsa.compiler.notation.expressions import Operand
from sparsa.exporting.signature import Input
from sparsa.system.object_formats import link_options

MOST_DIMENSIONS = 32
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)  # numbered from 1
ERRORS = {
    "OK": "",
    "WRONG_COUNT": "of inputs or outputs, or a null pointer",
    "WRONG_DTYPE": "",
    "WRONG_RANK": "",
    "WRONG_SIZE": "a size or a fixed number does not suit the program",
    "BAD_DATA": "null, or not aligned to its elements",
    "BAD_ID": "an id or an offset is out of range",
    "OUT_OF_MEMORY": "",
    "FAILED": "any other cause, such as a solver that does not converge",
}
CODES = {name: code for code, name in enumerate(ERRORS)}


def header_text(name: str, inputs: Sequence[Input], outputs: Sequence[Operand], target: Target) -> str:
    def shape(operand: Operand) -> str:
        return ", ".join("?" if size.constant is None else str(size.constant) for size in operand.shape)

    dtypes = "\n".join(f"    SPARSA_{dtype.upper()} = {code}," for code, dtype in enumerate(DTYPES, 1))
    errors = "\n".join(
        f"    SPARSA_{error} = {CODES[error]}," + (f" /* {note} */" if note else "") for error, note in ERRORS.items()
    )
    listed = [f" *   inputs[{number}]  {own}" for number, own in enumerate(inputs)]
    listed += [f" *   outputs[{number}] {own.dtype}[{shape(own)}]" for number, own in enumerate(outputs)]
    signature = "\n".join(listed)
    return f"""\
/* Written by `sparsa export`, for the processor {target.cpu}. Link with {name}.o{link_options(target.triple)}. */
#ifndef SPARSA_EXPORTED_{name}_H
#define SPARSA_EXPORTED_{name}_H

#include <stdint.h>

#ifndef SPARSA_ARRAY_1
#define SPARSA_ARRAY_1
enum {{
{dtypes}
}};

enum {{
{errors}
}};

/* Its elements are contiguous, in row-major order. A number has rank 0. */
typedef struct {{
    int64_t dtype;
    int64_t rank;
    void *data;
    int64_t shape[{MOST_DIMENSIONS}];
}} sparsa_array;
#endif

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {name.upper()}_INPUTS = {len(inputs)}, {name.upper()}_OUTPUTS = {len(outputs)} }};

/* Gives SPARSA_OK and fills the outputs, each of which the caller must free; or an error, and nothing to free.
 * The inputs are only read. Several threads may call it at once. Sizes with one name must be equal.
 *
{signature}
 */
int {name}_run(const sparsa_array *inputs, int64_t input_count, sparsa_array *outputs, int64_t output_count);

/* Releases an output's data, and makes that null. */
void {name}_free(sparsa_array *output);

#ifdef __cplusplus
}}
#endif
#endif
"""
