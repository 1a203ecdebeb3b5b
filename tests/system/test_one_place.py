"""Only `sparsa.system` asks which system it is on, or uses what some system lacks."""

import ast
import re
from pathlib import Path

import pytest

import sparsa

SOURCE = Path(sparsa.__file__).parent
NAMES = re.compile(
    r"""(platform|fcntl|resource|pwd|grp|termios|pty|msvcrt|winreg|_winapi|ctypes\.util)(\..*)?
    | sys\.(platform|abiflags|getwindowsversion)
    | os\.(name|uname|fork|register_at_fork|sysconf\w*|sched_\w+|p(read|write)v?|gete?[ug]id|fch(own|mod)|mkfifo|nice
        |killpg|getloadavg|statvfs|fdatasync|lockf|posix_\w+|RTLD_\w+|O_(TMPFILE|DIRECT\w*|BINARY|NONBLOCK|CLOEXEC))
    | ctypes\.(CDLL|WinDLL|cdll|windll|c_u?long)
    | mmap\.(MADV|MAP|PROT)_\w+
    | signal\.(SIG(?!INT$|TERM$|_)\w+|alarm|setitimer|pthread_\w+)
    | time\.(CLOCK_\w+|clock_\w+)""",
    re.VERBOSE,
)
TEXTS = re.compile(r"/(proc|sys|dev)/|pthread_|(linux|darwin|win32|macos|sched_yield|clock_gettime|madvise|sysconf)$")


def offences(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                used = [alias.name for alias in names]
            case ast.ImportFrom(module, names):
                used = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute(ast.Name(owner), name) if owner in ("sys", "os", "ctypes", "mmap", "signal", "time"):
                used = [f"{owner}.{name}"]
            case ast.Call(ast.Name("hasattr" | "getattr"), [ast.Name("os" | "mmap" | "signal"), *_]):
                used = []
                yield node.lineno, ast.unparse(node)
            case ast.Constant(str(text)) if TEXTS.match(text):
                used = []
                yield node.lineno, text
            case _:
                continue
        yield from ((node.lineno, name) for name in used if NAMES.fullmatch(name))


def test_no_other_package_depends_on_the_system():
    files = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "system"]
    found = [f"{path}:{line}: {what}" for path in files for line, what in offences(path.read_bytes())]
    assert len(files) > 100 and not found


@pytest.mark.parametrize(
    "source",
    [
        "import fcntl",
        "from sys import platform",
        "os.register_at_fork(before=f)",
        "hasattr(mmap, name)",
        "open('/proc/self/maps')",
        "call('pthread_create')",
        "signal.SIGALRM",
        "'linux' in triple",
    ],
)
def test_each_way_of_asking_is_found(source):
    assert list(offences(source))
