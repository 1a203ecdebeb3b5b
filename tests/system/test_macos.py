"""What can be checked of macOS from Linux."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import run
from systems import only_linux

from sparsa.system import processors

M2 = {
    "hw.optional.arm.FEAT_DotProd": (1).to_bytes(4, "little"),
    "hw.optional.arm.FEAT_I8MM": (1).to_bytes(4, "little"),
    "hw.l1dcachesize": (64 << 10).to_bytes(8, "little"),
    "hw.perflevel0.l1dcachesize": (128 << 10).to_bytes(4, "little"),
    "hw.perflevel0.l2cachesize": (16 << 20).to_bytes(4, "little"),
    "hw.perflevel0.cpusperl2": (4).to_bytes(4, "little"),
    "machdep.cpu.brand_string": b"Apple M2\0",
}


@only_linux
def test_every_kind_of_object_loads_and_those_for_this_architecture_run(tmp_path):
    """The runtime, programs, routines and an optimizer's step, each light and optimized. A bad object aborts."""
    script = f"""
        import platform
        sys.path.append({str(Path(__file__).parent)!r})
        import as_macos
        from sparsa import heuristics
        from sparsa.backends.cpu.runtime import optimized_code, python_entry, support
        from sparsa.backends.cpu.runtime.calling_convention import PROGRAM
        from sparsa.backends.llvm import machine
        from sparsa.exporting.c_library import write_c_library

        os.chdir({str(tmp_path)!r})
        heuristics.GRAIN = 1
        as_macos.become(platform.machine())
        (tensor, a), x, z = sparse(50, 40), array(40, 4), np.array([1 + 2j, -0.5j])
        assert_matches(tensor @ x, a @ x)
        assert_matches(sa.from_coo(tensor.coords[:, ::-1], tensor.values[::-1], shape=a.shape).to_numpy(), a)
        assert_matches(sa.compute("y[i] = sin(z[i]) * abs(z[i])", z=z), np.sin(z) * abs(z))
        table = sa.Parameter(np.ones((4, 2)))
        sa.optim.SGD([table], 0.5).minimize(lambda table, ids: sa.sum(table[ids]))(np.array([1, 1]))
        assert table.to_numpy()[:, 0].tolist() == [1, 0, 1, 1]
        sa.export(sa.jit(lambda x: x * 2), x, path="double.sparsa")
        with open(write_c_library("double.sparsa", ".")[0], "rb") as file:
            _, names = as_macos.read_object(file.read())
        assert "pthread_create" in names and names <= as_macos.LIBSYSTEM, names - as_macos.LIBSYSTEM

        as_macos.become("aarch64")
        as_macos.loaded.clear()
        kept, optimized_code._KERNELS = [optimized_code._KERNELS], {{}}
        for key, build in as_macos.builds.items():
            for is_light in [False] if key == support.KEY else [False, True]:
                kept.append(as_macos.load(f"again {{is_light}} {{key}}", build, is_light))
                assert kept[-1].address(python_entry.ENTRY if key == support.KEY else PROGRAM)
        assert len(as_macos.loaded) > len(kept) > 8 and set(as_macos.loaded) == {{as_macos.ARM64}}
        print(machine.host_target().triple, flush=True)
        os._exit(0)  # any further code would be for Arm
    """
    assert run(script, SPARSA_CACHE_DIR=tmp_path) == "arm64-apple-macosx11.0.0"


@pytest.mark.parametrize("has_i8mm", [True, False])
def test_the_processor_is_read_from_sysctl(has_i8mm, monkeypatch):
    def read(name, value, length, new, new_length):
        if (found := M2.get(name.decode())) is None or (b"I8MM" in name and not has_i8mm):
            return -1
        ctypes.memmove(value, found, len(found))
        length.contents.value = len(found)
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(processors, "system_library", lambda: SimpleNamespace(sysctlbyname=read))
        found = processors.model_name(), processors.arm_features(), processors.cache_bytes()
    assert found == ("Apple M2", {"dotprod": True, "i8mm": has_i8mm}, {1: 128 << 10, 2: 4 << 20, 3: 16 << 20})
