"""Has LLVM turn functions into machine code in this process. Each is compiled only once."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from llvmlite import binding as llvm

from rltrain.compiler.backends.native.cpus import Cpu

# Without these, LLVM would use only half of each AVX-512 register.
ATTRIBUTES = 'attributes #0 = { "min-legal-vector-width"="512" "prefer-vector-width"="512" }'


class Function(Protocol):
    needs: dict[str, str]  # the text of each function that it calls, by name

    def definition(self) -> tuple[str, str]:
        """Its name and its text."""


def module_text(functions: Sequence[Function]) -> str:
    texts: dict[str, str] = {}
    for function in functions:
        texts |= function.needs | dict([function.definition()])
    return "\n".join([*texts.values(), ATTRIBUTES])


@cache
def compiler(cpu: Cpu) -> "Compiler":
    return Compiler(cpu)


class Compiler:
    def __init__(self, cpu: Cpu) -> None:
        """Raises OSError if the system forbids executable memory."""
        llvm.check_jit_execution()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu.name, cpu.features, opt=2, jit=True)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self.known: dict[str, int] = {}

    def addresses(self, functions: Sequence[Function]) -> list[int]:
        names = [function.definition()[0] for function in functions]
        if new := {n: f for n, f in zip(names, functions, strict=True) if n not in self.known}:
            # The text is already as it should run, so none of LLVM's slow optimisers is needed.
            module = llvm.parse_assembly(module_text(list(new.values())))
            module.verify()
            self.engine.add_module(module)
            self.engine.finalize_object()
            self.known |= {name: self.engine.get_function_address(name) for name in new}
        return [self.known[name] for name in names]
