"""The speed of the streams, and their peak memory on some data and on ten times as much.

python benchmarks/streaming.py [MEGABYTES]
"""

import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sparsa as sa

FEATURES, WIDTH, ROWS = 300_000_000, 300, 250
RECORD = [("label", "<f4"), ("ids", "<i4", WIDTH)]


def peak_mebibytes() -> float:
    """Linux's `ru_maxrss` starts from the parent's size, so its own count is read where there is one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(path: str, shuffle_buffer: int) -> None:
    """Runs in a process of its own, so that the peak is this stream's."""
    options = {"n_features": FEATURES, "shuffle_buffer": shuffle_buffer}
    if path.endswith(".bin"):
        stream = sa.stream_records(path, 256, record=RECORD, **options)
    else:
        stream = sa.stream_libsvm(path, 256, zero_based=True, **options)
    start = time.perf_counter()
    entries = sum(X.nnz for X, _ in stream)
    print(json.dumps([entries, entries / (time.perf_counter() - start), peak_mebibytes()]))


def main(megabytes: float) -> None:
    rng = np.random.default_rng(0)
    records = np.zeros(ROWS, RECORD)
    records["ids"] = np.sort(rng.integers(FEATURES, size=(ROWS, WIDTH)))
    lines = ("1 " + " ".join(f"{id}:{rng.random():.4f}" for id in row) + "\n" for row in records["ids"])
    text = "".join(lines).encode()
    copies = max(1, round(megabytes * 1e6 / len(text)))
    cases = [
        ("text", "a.svm", text, 0),
        ("text, shuffled", "a.svm", text, 2000),
        ("gzip", "a.svm.gz", gzip.compress(text, 4), 0),
        ("records", "a.bin", records.tobytes(), 0),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for label, name, unit, shuffle_buffer in cases:
            path, results = Path(folder) / name, []
            for count in 1, copies, 10 * copies:  # the first run only fills the kernel cache
                with path.open("wb") as file:
                    file.writelines([unit] * count)
                command = [sys.executable, __file__, "--measure", str(path), str(shuffle_buffer)]
                results.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
            _, (few, _, low), (many, speed, high) = results
            peaks = f"peak {low:.0f} MiB for {few / 1e6:.1f}M entries, {high:.0f} MiB for {many / 1e6:.0f}M"
            print(f"{label}: {speed / 1e6:.0f}M entries a second; {peaks}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        main(float(sys.argv[1]) if sys.argv[1:] else 50)
