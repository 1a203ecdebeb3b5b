"""Each system's triples, and the object code that LLVM's loader can take there."""

from sparsa.errors import SparsaValueError

LINUX, MACOS, WINDOWS = "linux", "macos", "windows"
# On Windows the loader takes only ELF, which then holds code with Windows' calling convention.
_TRIPLES = {
    ("x86_64", LINUX): "x86_64-unknown-linux-gnu",
    ("aarch64", LINUX): "aarch64-unknown-linux-gnu",
    ("x86_64", MACOS): "x86_64-apple-macosx11.0.0",
    ("aarch64", MACOS): "arm64-apple-macosx11.0.0",
    ("x86_64", WINDOWS): "x86_64-pc-windows-msvc-elf",
}


def architecture_of(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def system_of(triple: str) -> str:
    return MACOS if "-apple-" in triple else triple.split("-")[2]


def triple_for(architecture: str, system: str) -> str:
    """It names no release of the system, so that stored code outlasts an update."""
    if (architecture, system) not in _TRIPLES:
        raise SparsaValueError(
            "Sparsa runs on Linux and macOS with 64-bit x86 or Arm processors, and on Windows with 64-bit x86, "
            f"not on {system} with {architecture}"
        )
    return _TRIPLES[architecture, system]


def likely_triple(architecture: str, cpu: str, host: str) -> str:
    """For a processor that is given by name: the host's system if that runs on such processors, and else Linux."""
    is_shared = {MACOS: cpu.startswith("apple-"), WINDOWS: architecture == "x86_64"}.get(system_of(host))
    return triple_for(architecture, system_of(host) if is_shared else LINUX)


def linkable_triple(triple: str) -> str:
    """The triple of an object for the system's own linker."""
    return triple.removesuffix("-elf")


def addressing(triple: str) -> dict[str, str]:
    """The relocation and code models. Small code is the fastest, but can reach only what lies near it.

    The loader bridges the distance to other libraries with stubs and a table of addresses only in Linux's ELF.
    """
    if triple.endswith("-elf"):
        return {"reloc": "static", "codemodel": "large"}
    return {"reloc": "pic", "codemodel": "large" if system_of(triple) == MACOS else "small"}


def library_name(function: str, triple: str) -> str:
    """What the C library exports a standard function as."""
    return "_hypotf" if function == "hypotf" and system_of(triple) == WINDOWS else function


def passes_complex_in_memory(triple: str) -> bool:
    """Whether C takes and gives a complex double by its address, and not as two doubles."""
    return system_of(triple) == WINDOWS


def misplaces_branch_cuts(triple: str) -> bool:
    """Whether the C library errs on some cuts. Microsoft's takes the inverse sine of 2 + 0i to be real."""
    return system_of(triple) == WINDOWS


def link_options(triple: str) -> str:
    """What a C compiler needs in order to link an exported object."""
    return "" if system_of(triple) == WINDOWS else " -lm -pthread"
