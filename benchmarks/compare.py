"""Times each workload beside the fastest other library, and says how near it comes to the machine's limit."""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import inputs
import limits
import numpy as np
import scipy.sparse as sp
import torch
from timing import duration, race
from workloads import WORKLOADS, Case

import sparsa as sa


def comparable(result: object) -> np.ndarray | sp.csr_array:
    if isinstance(result, tuple):
        return np.concatenate([comparable(part) for part in result])
    if isinstance(result, torch.Tensor):
        result = result.detach().numpy() if result.layout == torch.strided else sa.asarray(result)
    return result.to_scipy() if isinstance(result, sa.Tensor) else result


def measure(case: Case) -> tuple[float, float]:
    """The speed-up, and the share of our time that the limit accounts for."""
    found, expected = comparable(case.ours()), comparable(next(iter(case.rivals.values()))())
    tolerance = 0 if expected.dtype.kind == "i" else 1e-4 * abs(expected).max()
    assert found.shape == expected.shape and abs(found - expected).max() <= tolerance, f"{case.label} is wrong"
    ours, *others = race(case.ours, *case.rivals.values(), rounds=3)
    best, rival = min(zip(others, case.rivals))
    share = limits.limit_seconds(case.multiplications, case.size) / ours
    print(f"  {case.label:36}{duration(ours):>10}{best / ours:7.2f}x {rival:24}{share:5.0%} of the limit", flush=True)
    return best / ours, share


def draw(ratios: dict[str, list[float]], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.3 * len(ratios)), layout="constrained")
    for row, own in enumerate(ratios.values()):
        axes.plot(own, [row] * len(own), "o", color="tab:blue", alpha=0.35, markeredgewidth=0)
        axes.plot(statistics.geometric_mean(own), row, "|", color="black", markersize=14, markeredgewidth=2)
    ticks = [0.5, 1, 2, 4, 8, 16, 32]
    axes.set(xscale="log", xlabel="speed beside the fastest other library (dots: cases; bar: geometric mean)")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.grid(alpha=0.2)
    axes.minorticks_off()
    axes.invert_yaxis()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"runs the workloads whose names hold any: {'; '.join(WORKLOADS)}")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draws the results")
    inputs.add_data_option(parser)
    options, ratios, lines = parser.parse_args(), {}, []
    warnings.filterwarnings("ignore", "Sparse")
    for name in (name for name in WORKLOADS if any(word in name for word in options.words or [""])):
        print(name)
        with tempfile.TemporaryDirectory() as os.environ["SPARSA_CACHE_DIR"]:  # so that none has another's tuning
            own, shares = zip(*map(measure, WORKLOADS[name](options.data)))
        ratios[name], mean, share = own, statistics.geometric_mean(own), statistics.geometric_mean(shares)
        lines.append(f"| {name} | {mean:.2f}x | {min(own):.2f}x | {share:.0%} |")
    print("\n| workload | geometric mean | worst case | of the limit |\n|---|---|---|---|", *lines, sep="\n")
    rates = (f"{limits.bytes_per_second(power) / 1e9:.0f} GB/s at {2**power >> 20} MiB" for power in (20, 23, 29))
    print(f"limits: {2 * limits.multiplications_per_second() / 1e9:.0f} GFLOP/s;", ", ".join(rates))
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
