"""Has LLVM turn functions into machine code in this process. Each is compiled only once."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Protocol

from llvmlite import binding as llvm

from rltrain.compiler.backends.native.cpus import Cpu

# Without these, LLVM would use only half of each AVX-512 register.
ATTRIBUTES = 'attributes #0 = { "min-legal-vector-width"="512" "prefer-vector-width"="512" }'

_shared: Path | None = None  # This folder holds machine code, named for its text and its CPU.


class Function(Protocol):
    """A function in LLVM's intermediate representation (IR)."""

    needs: dict[str, str]  # the text of each function that it calls, by name

    def definition(self) -> tuple[str, str]:
        """Returns the function's name and its text."""


def module_text(functions: Sequence[Function]) -> str:
    """Returns an LLVM module that holds the functions and all that they call, each once."""
    texts: dict[str, str] = {}
    for function in functions:
        name, text = function.definition()
        texts |= function.needs
        texts[name] = text
    return "\n".join([*texts.values(), ATTRIBUTES])


def share_code_in(folder: Path) -> None:
    """Makes this process use the machine code that others leave in the folder, and add its own."""
    global _shared
    _shared = folder


def _keep(folder: Path, module: llvm.ModuleRef, code: bytes) -> None:
    with suppress(OSError):  # The other processes then compile it themselves.
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(code)
        Path(file.name).replace(folder / f"{module.name}.o")


def _kept(folder: Path, module: llvm.ModuleRef) -> bytes | None:
    file = folder / f"{module.name}.o"
    return file.read_bytes() if file.exists() else None


@cache
def compiler(cpu: Cpu) -> "Compiler":
    """Returns the one compiler that this process has for the kind of CPU."""
    return Compiler(cpu)


class Compiler:
    """Compiles functions, and keeps their machine code for as long as it lives."""

    def __init__(self, cpu: Cpu) -> None:
        """Raises OSError if the system forbids executable memory."""
        llvm.check_jit_execution()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu.name, cpu.features, opt=2, jit=True)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        if _shared:
            self.engine.set_object_cache(partial(_keep, _shared), partial(_kept, _shared))
        self.cpu = cpu
        self.known: dict[str, int] = {}  # each compiled function's address, by name

    def addresses(self, functions: Sequence[Function]) -> list[int]:
        """Returns where each function's machine code lies, compiling those that are new."""
        names = [function.definition()[0] for function in functions]
        new = {name: f for name, f in zip(names, functions, strict=True) if name not in self.known}
        if new:
            # The text is already as it should run, so none of LLVM's slow optimisers is needed.
            text = module_text(list(new.values()))
            module = llvm.parse_assembly(text)
            module.name = hashlib.sha256(f"{self.cpu}{text}".encode()).hexdigest()
            module.verify()
            self.engine.add_module(module)
            self.engine.finalize_object()
            self.known |= {name: self.engine.get_function_address(name) for name in new}
        return [self.known[name] for name in names]
