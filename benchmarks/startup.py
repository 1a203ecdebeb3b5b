"""Times first calls in fresh processes, and the overhead of a warm call."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import scipy.sparse
from timing import compare, duration

import sparsa as sa

PROCESSES = 3


def random_matrix(size: int, density: float, seed: int = 0) -> scipy.sparse.csr_array:
    return scipy.sparse.random_array((size, size), density=density, format="csr", dtype=np.float32, rng=seed)


def first_product() -> dict[str, float]:
    matrix, dense = random_matrix(1000, 0.01), np.ones((1000, 64), np.float32)
    start = time.perf_counter()
    tensor = sa.asarray(matrix)
    converted = time.perf_counter()
    result = tensor @ dense
    end = time.perf_counter()
    np.testing.assert_allclose(result, matrix @ dense, rtol=1e-5)
    return {"in all": end - start, "asarray": converted - start, "product": end - converted}


def sum_of_eight() -> dict[str, float]:
    matrices = {name: random_matrix(100, 0.05, seed) for seed, name in enumerate("ABCDEFGH")}
    tensors = {name: sa.asarray(matrix) for name, matrix in matrices.items()}
    start = time.perf_counter()
    result = sa.compute("Y[i,j] = " + " + ".join(f"{name}[i,j]" for name in tensors), **tensors)
    end = time.perf_counter()
    np.testing.assert_allclose(result.to_numpy(), sum(matrices.values()).toarray(), rtol=1e-5)
    return {"first call": end - start}


CASES = {"first product": first_product, "sum of eight sparse operands": sum_of_eight}


def in_fresh_process(case: str, cache: str) -> dict[str, float]:
    environment = {**os.environ, "SPARSA_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, __file__, case], env=environment))


def main() -> None:
    for case in CASES:
        runs: dict[str, list[dict[str, float]]] = {"empty cache": [], "disk cache": []}
        for _ in range(PROCESSES):
            with tempfile.TemporaryDirectory() as cache:
                for own in runs.values():  # the first process fills the cache for the second
                    own.append(in_fresh_process(case, cache))
        for label, own in runs.items():
            medians = (f"{part} {duration(statistics.median(run[part] for run in own))}" for part in own[0])
            print(f"{case}, {label}: {', '.join(medians)}", flush=True)

    matrix = random_matrix(10, 0.3)
    tensor = sa.asarray(matrix)
    for label, dense in {"vector": np.ones(10, np.float32), "matrix": np.ones((10, 10), np.float32)}.items():
        np.testing.assert_allclose(tensor @ dense, matrix @ dense, rtol=1e-5)
        compare(f"warm 10 x 10 times a {label}", Sparsa=lambda x=dense: tensor @ x, SciPy=lambda x=dense: matrix @ x)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(CASES[sys.argv[1]]()))
    else:
        main()
