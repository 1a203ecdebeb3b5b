"""Every dtype that a tensor stores."""

from sparsa.compiler.loop.types import NUMPY_DTYPES, bfloat16_dtype

BFLOAT16_DTYPE = bfloat16_dtype()
DTYPES = (*NUMPY_DTYPES, BFLOAT16_DTYPE)
