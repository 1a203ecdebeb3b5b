"""Runs every benchmark behind the figures in the docs, each in a new process with an empty cache."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from inputs import add_data_option, files, power_law

import sparsa as sa

HERE = Path(__file__).parent


def commands(data: Path | None, chart: Path | None, scratch: Path) -> dict[str, tuple[list[list], list[str]]]:
    """For each script: its arguments in each run, and the packages that it needs beyond the development ones."""
    graphs, cora = files(data, "graphs") or files(data, "."), [data / "cora"] if data else []
    if not graphs:
        sa.write(scratch / "graph.mtx", sa.asarray(power_law(30_000, 150_000)))
        graphs = [scratch / "graph.mtx"]
    options = [f"--{name}={value}" for name, value in (("data", data), ("chart", chart)) if value]
    given, once = [[f"--data={data}"] if data else []], [[]]
    plain = "cliffs", "formats", "startup", "compile_time", "programs", "training", "streaming", "frameworks"
    return {
        "compare": ([options], ["sklearn"]),
        **dict.fromkeys(plain, (once, [])),
        "gcn": ([[folder for folder in cora if folder.is_dir()]], []),
        "stencils": ([[], ["surface", "--format=coo"]], []),
        "locality": ([[], ["dense communities", "--nodes=10000"]], []),
        "selection": (given, ["sparse_dot_topn"]),
        **dict.fromkeys(("reductions", "graph_search"), (given, ["graphblas"])),
        **dict.fromkeys(("torch_lookup", "masked_attention", "gat_memory", "sharded_traffic"), (once, [])),
        "bag_collection": (once, ["fbgemm_gpu"]),
        "one_pass": ([[scratch / "clicks"]], ["vowpalwabbit"]),
        "torch_gat": ([graphs[:1]], []),
        "torch_geometric_layers": ([[min(graphs, key=lambda path: path.stat().st_size)]], []),
        "torch_distilbert": ([[], ["--pruned=0"]], ["transformers", "onnx", "onnxruntime"]),
        "torch_distilgpt2": ([[], ["--pruned=0"]], ["transformers"]),
        "serving": ([[], ["--quantize=int8"]], ["transformers"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help="names in this folder, without .py; by default all")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draws the comparison with other libraries")
    add_data_option(parser)
    options, failed = parser.parse_args(), []
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    with tempfile.TemporaryDirectory() as scratch:
        known = commands(options.data, options.chart, Path(scratch))
        if unknown := set(options.scripts) - known.keys():
            parser.error(f"there is no {', '.join(sorted(unknown))}; the scripts are {', '.join(known)}")
        for name in options.scripts or known:
            runs, packages = known[name]
            print(f"\n== {name}", flush=True)
            if missing := [package for package in packages if not importlib.util.find_spec(package)]:
                print(f"skipped, for want of {', '.join(missing)}: pip install -r {HERE / 'requirements.txt'}")
                continue
            environment = {**os.environ, "SPARSA_CACHE_DIR": f"{scratch}/{name}"}
            for number, arguments in enumerate(runs):
                if number:
                    print(f"-- with {' '.join(arguments)}", flush=True)
                if subprocess.run([sys.executable, HERE / f"{name}.py", *arguments], env=environment).returncode:
                    failed.append(name)
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
