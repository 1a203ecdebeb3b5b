"""Loads one object file into this process."""

from typing import Any

import llvmlite.binding as llvm

from sparsa.backends.llvm.llvm_lock import using_llvm
from sparsa.backends.llvm.machine import create_machine, host_target


class ObjectCode:
    """It must never be dropped: threads and the destructors of results may outlive any owner."""

    def __init__(self, code: bytes) -> None:
        with using_llvm():
            # llvmlite's memory manager keeps an object's sections together, as the small code model needs.
            empty = llvm.parse_assembly("")
            self._engine: Any = llvm.create_mcjit_compiler(empty, create_machine(host_target()), use_lmm=True)
            self._engine.remove_module(empty)  # or it would be compiled, which takes longer than the loading
            del empty
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        self._addresses: dict[str, int] = {}

    def address(self, name: str) -> int:
        if name not in self._addresses:
            with using_llvm():
                self._addresses[name] = int(self._engine.get_global_value_address(name))
        return self._addresses[name]


def define_symbol(name: str, address: int) -> None:
    """Makes an address known to code that is loaded later."""
    with using_llvm():
        llvm.add_symbol(name, address)
