"""PyTorch's products of many rows with a small matrix, in Sparsa's operators."""

from __future__ import annotations

from typing import Any

import torch

import sparsa as sa
from sparsa import heuristics
from sparsa.torch.fusing.fx_values import Value
from sparsa.torch.fusing.translation import Role, rule


def _objection(rows: Any, matrix: Any) -> str | None:
    if rows.ndim < 2 or matrix.ndim != 2:
        return "it is not a product of rows with one matrix"
    if rows.is_cuda:
        return "on a GPU, dense products are left to cuBLAS"
    if rows.dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled("cpu"):
        return "it is not in float32 or float64"
    is_small = all(isinstance(size, int) for size in matrix.shape) and matrix.numel() <= heuristics.LARGEST_FUSED_WEIGHT
    return None if is_small else "PyTorch is as fast with a matrix that is large, or whose size varies"


def _product(rows: Value, matrix: Value, subscripts: str) -> Any:
    batch = "abcdefgh"[: rows.ndim - 1]
    return sa.einsum(f"{batch}j,{subscripts}->{batch}k", rows.array, matrix.array)


@rule(Role.PRODUCT, unless=lambda input, weight, **_: _objection(input, weight))
def _linear(input: Value, weight: Value, bias: Value | None = None) -> Any:
    product = _product(input, weight, "kj")
    return product if bias is None else product + bias.array


@rule(Role.PRODUCT, "matmul", "mm", unless=lambda input, other: _objection(input, other))
def _matmul(input: Value, other: Value) -> Any:
    return _product(input, other, "jk")
