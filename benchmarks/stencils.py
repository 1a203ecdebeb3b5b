"""Times a 3 x 3 x 3 submanifold convolution beside PyTorch's loop over offsets, and a Laplacian beside SciPy."""

import argparse
import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse
import torch
from timing import compare

import sparsa as sa

SIDE = 4096
VOXELS = "(x, y, z, c) -> (x: compressed, y: compressed, z: compressed, c: dense)"
CONVOLUTION = "Y[x,y,z,k] = M[x,y,z] * V[x+a-1, y+b-1, z+d-1, c] * W[a,b,d,c,k]"
LAPLACIAN = "L[x,y] = M[x,y] * (U[x-1,y] + U[x+1,y] + U[x,y-1] + U[x,y+1] - 4 * U[x,y])"


def cloud(kind: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted voxels: of a sphere's surface, as a scanner gives; of a solid ball; or a tenth of a cube, at random."""
    side = round(
        {"surface": (count / 2.5) ** 0.5, "solid": (2.2 * count) ** (1 / 3), "dust": (10 * count) ** (1 / 3)}[kind]
    )
    voxels = np.indices((side + 4,) * 3).reshape(3, -1)
    radii = np.linalg.norm(voxels - (side + 3.3) / 2, axis=0)
    distances = {"surface": abs(radii - 0.45 * side), "solid": radii, "dust": rng.random(len(radii))}[kind]
    return voxels[:, np.sort(np.argsort(distances)[:count])] + SIDE // 2


def neighbours(coords: np.ndarray, offset: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the cells that have a neighbour at this offset, and those of the neighbours."""
    keys, wanted = (np.ravel_multi_index(at, (SIDE,) * len(at)) for at in (coords, coords + np.c_[list(offset)]))
    found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    cells = np.flatnonzero(keys[found] == wanted)
    return cells, found[cells]


def convolutions(kind: str, count: int, channels: int, format: str, rounds: int) -> None:
    rng = np.random.default_rng(0)
    coords, shape = cloud(kind, count, rng), (SIDE,) * 3
    features, cotangent = (torch.randn(count, channels) for _ in range(2))
    weights = torch.randn(3, 3, 3, channels, channels, requires_grad=True)
    M = sa.from_coo(coords, shape=shape)
    V = sa.from_coo(
        [*coords.repeat(channels, 1), np.tile(np.arange(channels), count)], shape=(*shape, channels), format=format
    )
    pairs = [
        tuple(map(torch.from_numpy, neighbours(coords, offset))) for offset in itertools.product((-1, 0, 1), repeat=3)
    ]
    features.requires_grad_()

    def ours() -> torch.Tensor:
        result = sa.compute(CONVOLUTION, M=M, V=V.with_values(features.reshape(-1)), W=weights)
        return torch.as_tensor(result.values).view(count, -1)

    def theirs() -> torch.Tensor:
        result = torch.zeros(count, channels)
        for (cells, sources), own in zip(pairs, weights.view(27, channels, channels)):
            result.index_add_(0, cells, features.index_select(0, sources) @ own)
        return result

    def both_passes(layer):
        return lambda: torch.autograd.grad(layer(), (features, weights), cotangent)

    for own, other in zip((ours(), *both_passes(ours)()), (theirs(), *both_passes(theirs)())):
        assert torch.dist(own, other) < 1e-5 * other.norm()
    label = f"{kind}, {sum(len(cells) for cells, _ in pairs) / count:.1f} neighbours"
    with torch.no_grad():
        compare(f"{label}, forward", rounds, sparsa=ours, pytorch=theirs)
    compare(f"{label}, both passes", rounds, sparsa=both_passes(ours), pytorch=both_passes(theirs))


def laplacian(rounds: int) -> None:
    """On the million cells of a ring. SciPy multiplies by the assembled matrix."""
    cells = np.indices((2000, 2000)).reshape(2, -1)
    coords = cells[:, abs(np.linalg.norm(cells - 1000, axis=0) - 800) < 100]
    values = np.random.default_rng(0).normal(size=(count := coords.shape[1]))
    U = sa.from_coo(coords, values, shape=(10**9, 10**9), format="dcsr")
    rows, columns = np.hstack([neighbours(coords, offset) for offset in ((-1, 0), (1, 0), (0, -1), (0, 1))]).astype(
        "i4"
    )
    matrix = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns))) - 4 * scipy.sparse.eye_array(count)
    M = U.pattern
    assert np.allclose(sa.compute(LAPLACIAN, M=M, U=U).values, matrix @ values)
    compare("Laplacian", rounds, sparsa=lambda: sa.compute(LAPLACIAN, M=M, U=U), scipy=lambda: matrix @ values)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["surface", "solid", "dust", "laplacian"])
    parser.add_argument("--voxels", type=int, default=35_000)
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--format", default=VOXELS, help="of the features, such as coo")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(arguments)
    for case in options.cases:
        if case == "laplacian":
            laplacian(options.rounds)
        else:
            convolutions(case, options.voxels, options.channels, options.format, options.rounds)


if __name__ == "__main__":
    main()
