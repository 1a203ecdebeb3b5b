"""One pass of `sparsa train` beside Vowpal Wabbit's, each as a whole process, on generated clicks.

python benchmarks/one_pass.py FOLDER [ROUNDS]

It writes 2 million rows of 40 categories to FOLDER, as LIBSVM text, as TSV and in Vowpal Wabbit's format: 1.9 GB.
"""

import os
import re
import statistics
import subprocess
import sys
import time

ROWS, TEST_ROWS, FEATURES, VOCABULARY = 2_000_000, 100_000, 40, 25_000
TRAIN = "sparsa train --epochs 1 --holdout 0"
RUNS = {
    "Vowpal Wabbit": (
        "vowpalwabbit -d {}.vw -b 20 --loss_function logistic -f vw.model --quiet",
        "vowpalwabbit -d test.vw -t -i vw.model --loss_function logistic",
    ),
    "the same, hashed": (  # as a table's cells are, and into as many features
        "vowpalwabbit -d {}.vw -b 22 --hash all --loss_function logistic -f hashed.model --quiet",
        "vowpalwabbit -d test.vw -t -i hashed.model --hash all --loss_function logistic",
    ),
    "Sparsa, LIBSVM": (TRAIN + " {}.svm -o svm.model", "sparsa predict svm.model test.svm -o /dev/null"),
    "Sparsa, TSV": (
        TRAIN + f" {{}}.tsv --label 0 --categorical 1-{FEATURES} -o tsv.model",
        "sparsa predict tsv.model test.tsv -o /dev/null",
    ),
}


def write_files():
    """Each column's categories follow Zipf's law, and the labels a logistic model."""
    import numpy as np
    import pyarrow as pa
    from pyarrow.compute import binary_join_element_wise as joined

    rng, columns = np.random.default_rng(0), np.arange(FEATURES)[:, None]
    weights = rng.normal(0, 0.3, (FEATURES, VOCABULARY))
    for name in ["train"] * (ROWS // TEST_ROWS) + ["test"]:
        categories = (VOCABULARY ** rng.random((FEATURES, TEST_ROWS))).astype(np.int64) - 1
        is_click = rng.logistic(size=TEST_ROWS) < weights[columns, categories].sum(0) - 0.5
        labels = pa.array(np.where(is_click, "1", "-1"))
        ids = [pa.array(column).cast(pa.string()) for column in categories + columns * VOCABULARY + 1]
        kinds = {"svm": (joined(*ids, "", ":1 "), " "), "vw": ("|", *ids, " "), "tsv": (*ids, "\t")}
        for kind, parts in kinds.items():
            with open(f"{name}.{kind}", "a") as file:
                file.write("\n".join(joined(labels, *parts).to_pylist()) + "\n")


def run(command):
    """Its seconds, its peak megabytes and its output."""
    for name in filter(os.path.isfile, command.split()):  # so that no run waits for the disk
        with open(name, "rb") as file:
            while file.read(1 << 20):
                pass
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", *command.split()], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = child.stdout.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, output
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, output


def main(folder, rounds=3):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    if not os.path.exists("test.tsv"):
        if (child := os.fork()) == 0:  # a child's peak memory starts at its parent's
            write_files()
            os._exit(0)
        os.waitpid(child, 0)
    for train, _ in RUNS.values():
        run(train.format("test"))  # fills the cache of kernels
    results = [[run(train.format("train")) for train, _ in RUNS.values()] for _ in range(int(rounds))]
    for (name, (_, test)), own in zip(RUNS.items(), zip(*results)):
        seconds, megabytes, _ = zip(*own)
        loss = float(re.findall(r"(?:average loss =|: loss) ([\d.]+)", run(test)[2])[-1])
        times = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{name:<18}{times}, {max(megabytes):.0f} MB, test loss {loss:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
