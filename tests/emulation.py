"""Runs tests on another platform, from x86-64 Linux: `python tests/emulation.py arm|windows [PYTEST_ARGUMENTS]`.

The first run installs the emulator from Debian's packages, that platform's Python from conda-forge, and its wheels from
PyPI. All but the emulator go in `build/emulation`, or in the folder that `EMULATION_DIR` names.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = "3.11"  # later ones do not start under Debian's Wine
TESTS = [f"tests/{name}" for name in ("system", "backends/cpu", "compiler", "array", "storage", "io", "optim")]
# pip reads the markers on a wheel's requirements as if for this machine, so it would miss some and add CUDA to PyTorch.
TOOLS = "pytest", "pytest-xdist", "pyarrow", "colorama", "tzdata"
FOR_TORCH = "filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy"


def call(*command, **options):
    print(shlex.join(map(str, command)), flush=True)
    subprocess.run(command, check=True, **options)


class Arm:
    packages = "qemu-user-static", "libc6-arm64-cross"
    conda_platform, site_packages = "linux-aarch64", f"lib/python{PYTHON}/site-packages"
    wheel_platforms = "manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64"
    torch = "torch==2.10.0"  # later wheels for Arm need CUDA's libraries
    pins = ()
    libraries = Path("/usr/aarch64-linux-gnu")

    def __init__(self, folder):
        self.folder, self.python = folder, [folder / "bin" / "emulated-python"]
        # It has `sdot` and not `usdot`. QEMU_CPU=max has both, and cortex-a72 neither.
        self.environment = {"QEMU_CPU": os.environ.get("QEMU_CPU", "neoverse-n1")}

    def has_emulator(self):
        return shutil.which("qemu-aarch64-static") and (self.libraries / "lib" / "libc.so.6").exists()

    def prepare(self):
        """The script becomes `sys.executable`, so that the tests' own subprocesses are emulated too."""
        real = shlex.quote(str(self.folder / "bin" / f"python{PYTHON}"))
        self.python[0].write_text(f'#!/bin/sh\nexec qemu-aarch64-static -L {self.libraries} -0 "$0" {real} "$@"\n')
        self.python[0].chmod(0o755)

    def path(self, path):
        return str(path)


class Windows:
    packages = "wine", "wine64"
    conda_platform, site_packages = "win-64", "Lib/site-packages"
    wheel_platforms = ("win_amd64",)
    torch = "torch==2.13.0"
    pins = ("typer==0.17.5",)  # the latest loads a library that needs a DLL which Debian's Wine lacks

    def __init__(self, folder):
        self.python = ["wine", folder / "python.exe"]
        self.environment = {
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            # Microsoft's C library; no offer of .NET or a browser, and no debugger for a crash to wait for
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
            "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP would ask for the NUMA nodes, which Wine lacks
        }

    def has_emulator(self):
        return shutil.which("wine")

    def prepare(self):
        call("wine", "winecfg", "-v", "win10", env=os.environ | self.environment)

    def path(self, path):
        return f"Z:{path}"


def install_emulator(packages):
    if not shutil.which("apt-get"):
        sys.exit(f"Install what Debian calls {' and '.join(packages)}, and run this again.")
    apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
    call(*apt, "update")
    call(*apt, "install", "--yes", "--no-install-recommends", *packages)


def install_python(platform, folder, requirements):
    if not shutil.which("micromamba"):
        sys.exit("Install micromamba, which fetches Python for other platforms, and run this again.")
    shutil.rmtree(folder, ignore_errors=True)
    source = "--platform", platform.conda_platform, "--override-channels", "--channel", "conda-forge"
    call("micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", folder, *source, f"python={PYTHON}")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", folder / platform.site_packages]
    pip += ["--only-binary=:all:", f"--python-version={PYTHON}"]
    pip += [f"--platform={name}" for name in platform.wheel_platforms]
    call(*pip, *requirements)
    call(*pip, "--no-deps", platform.torch)
    platform.prepare()


def main(name, *arguments):
    folder = Path(os.environ.get("EMULATION_DIR") or ROOT / "build" / "emulation").resolve() / name
    platform = {"arm": Arm, "windows": Windows}[name](folder)
    if not platform.has_emulator():
        install_emulator(platform.packages)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *TOOLS, *FOR_TORCH, *platform.pins]
    receipt, contents = folder / "installed", " ".join([*requirements, platform.torch])
    if not receipt.exists() or receipt.read_text() != contents:
        install_python(platform, folder, requirements)
        receipt.write_text(contents)
    environment = os.environ | platform.environment | {"PYTHONPATH": platform.path(ROOT / "src")}
    names_tests = any((ROOT / argument.partition("::")[0]).exists() for argument in arguments)
    command = [*platform.python, "-m", "pytest", "-p", "no:cacheprovider", *arguments, *([] if names_tests else TESTS)]
    # Python under Wine does not start unless its standard streams are pipes or a terminal.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        while output := process.stdout.read1():
            os.write(1, output)
    return process.returncode


if __name__ == "__main__":
    if sys.argv[1:2] not in (["arm"], ["windows"]):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
