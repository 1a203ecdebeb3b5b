"""Times formats on the matrices that suit them, and a conversion. All values are float32."""

import numpy as np
import scipy.sparse
from timing import compare

import sparsa as sa

ROWS = {"in cache": 2_000, "beyond cache": 400_000}
ROW_LENGTH = 32
RNG = np.random.default_rng(0)


def scattered(rows: int, length: int) -> scipy.sparse.csr_array:
    columns, offsets = RNG.integers(rows, size=rows * length, dtype=np.int32), np.arange(rows + 1, dtype=np.int32)
    matrix = scipy.sparse.csr_array((RNG.random(len(columns), np.float32), columns, offsets * length), (rows, rows))
    matrix.sum_duplicates()
    return matrix


def blocks(rows: int) -> scipy.sparse.bsr_array:
    outer = scattered(rows // 4, ROW_LENGTH // 4)
    values = RNG.random((outer.nnz, 4, 4), np.float32)
    return scipy.sparse.bsr_array((values, outer.indices, outer.indptr), shape=(rows, rows))


def band(rows: int) -> scipy.sparse.dia_array:
    values = RNG.random((ROW_LENGTH, rows), np.float32)
    return scipy.sparse.dia_array((values, np.arange(ROW_LENGTH) - ROW_LENGTH // 2), shape=(rows, rows))


def time_product(label: str, matrix: scipy.sparse.sparray, format: str) -> None:
    suited, plain = sa.asarray(matrix, format), sa.asarray(matrix.tocsr())
    vector = RNG.random(matrix.shape[1], np.float32)
    for tensor in suited, plain:
        np.testing.assert_allclose(tensor @ vector, matrix @ vector, rtol=1e-4)
    compare(f"{label}, {plain.nnz:,} entries", **{format: lambda: suited @ vector, "csr": lambda: plain @ vector})


def time_conversion(matrix: scipy.sparse.csr_array) -> None:
    tensor = sa.asarray(matrix)
    assert (tensor.asformat("csc").to_scipy() != matrix.tocsc()).nnz == 0
    compare(f"csr to csc, {matrix.nnz:,} entries", 5, Sparsa=lambda: tensor.asformat("csc"), SciPy=matrix.tocsc)


def main() -> None:
    for place, rows in ROWS.items():
        time_product(f"4 x 4 blocks times a vector, {place}", blocks(rows), "bsr(4,4)")
        time_product(f"band times a vector, {place}", band(rows), "dia")
    for rows in 2_000, 100_000:
        time_conversion(scattered(rows, ROW_LENGTH))


if __name__ == "__main__":
    main()
