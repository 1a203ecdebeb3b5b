"""Block-sparse attention with a sliding window and global tokens, as in Longformer and BigBird."""

import argparse
from collections.abc import Sequence

import numpy as np
import scipy.sparse
from common import Array

import sparsa as sa


def block_mask(length: int, block: int, window: int, global_blocks: int) -> sa.Tensor:
    """A block of tokens sees `window` blocks on each side. The first `global_blocks` see, and are seen by, all."""
    blocks = np.arange(-(-length // block))
    rows, columns = blocks[:, None], blocks[None, :]
    seen = (abs(rows - columns) <= window) | (rows < global_blocks) | (columns < global_blocks)
    tokens = scipy.sparse.kron(scipy.sparse.csr_array(seen), np.ones((block, block)), "csr")[:length, :length]
    return sa.asarray(tokens, f"bsr({block},{block})", "float32")


@sa.jit
def attention(mask: sa.Tensor, queries: Array, keys: Array, values: Array) -> Array:
    scores = sa.einsum("ij,id,jd->ij", mask, queries, keys) * queries.shape[1] ** -0.5
    return sa.softmax(scores, axis=1) @ values


def dense_attention(mask: Array, queries: Array, keys: Array, values: Array) -> Array:
    scores = np.where(mask != 0, queries @ keys.T / np.sqrt(queries.shape[1]), -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ values


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="tokens")
    parser.add_argument("--width", type=int, default=64, help="features of each token")
    parser.add_argument("--block", type=int, default=16, help="tokens in a block")
    parser.add_argument("--window", type=int, default=3, help="blocks seen on each side")
    parser.add_argument("--global-blocks", type=int, default=1)
    parser.add_argument("--explain", action="store_true", help="print the kernels")
    options = parser.parse_args(arguments)

    mask = block_mask(options.length, options.block, options.window, options.global_blocks)
    operands = np.random.default_rng(0).standard_normal((3, options.length, options.width), np.float32)
    if options.explain:
        print(attention.explain(mask, *operands))
    error = float(abs(attention(mask, *operands) - dense_attention(mask.to_numpy(), *operands)).max())
    print(f"{mask.nnz / options.length**2:.1%} of the scores computed; greatest difference from NumPy {error:.1e}")
    return error


if __name__ == "__main__":
    main()
