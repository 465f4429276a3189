"""Writes the one function that Python calls. It runs a list of kernels, alone or with helpers.

A kernel's units of work are dealt into parts, one for each thread, and a part is done in pieces.
A thread does its own part and then any pieces that nobody has claimed, so one that is slow or
asleep holds nothing up. A piece gives the same bits whoever computes it, and so the number of
threads changes no result.

Nothing is reset between calls. The calls are numbered, and the counts of claimed and of finished
pieces only grow.
"""

from functools import cache

import torch

from rltrain.compiler.backends.native.codegen.arrays import Array
from rltrain.compiler.backends.native.codegen.ir import INT, POINTER, Function, Value, where

LINE = 8  # 64-bit words in a cache line
# These are the words of a kernel's row in the plan. Each count that threads write has a cache line
# to itself, so that writing one does not take the others from the other cores.
CODE = 0  # the address of the kernel's machine code
TABLE = 1  # the address of its table of arrays
UNITS = 2
PIECES = 3  # the pieces in each part
PARTS = 4
FINISHED = LINE  # the count of finished pieces
CLAIMS = 2 * LINE  # the counts of claimed pieces, one line for each part
# A waiting thread checks this often before it offers its core to others. Checking answers sooner
# than yielding, but wastes time where threads outnumber the free cores.
PATIENCE = 20_000


def row_size(threads: int) -> int:
    """Returns the number of words in a row of the plan."""
    return CLAIMS + threads * LINE


@cache
def driver(threads: int) -> Function:
    """Returns the function that every thread calls on one plan, which has a row for each kernel."""
    function = Function(POINTER, INT, INT, INT, POINTER, POINTER)
    pointer, length, call, thread, workspace, sched_yield = function.parameters
    plan = Array(pointer, (row_size(threads), 1), torch.int64)
    emit = function.emit

    def peek(row: Value, column: Value | int) -> Value:
        """Loads a count that other threads write."""
        return emit(f"load atomic i64, {plan.at(row, column)} acquire, align 8", INT)

    def each_kernel(row: Value) -> None:
        code = plan.load(row, CODE).cast("inttoptr", POINTER)
        table = plan.load(row, TABLE).cast("inttoptr", POINTER)
        units = plan.load(row, UNITS)
        parts = plan.load(row, PARTS)
        pieces = plan.load(row, PIECES)

        def work_on_part(turn: Value, done: Value) -> list[Value]:
            part = (thread + turn).integer("urem", parts)  # a thread begins with its own part
            next_part = part + 1
            start = (units * part).integer("udiv", parts)
            stop = (units * next_part).integer("udiv", parts)
            claims = part * LINE + CLAIMS

            def try_piece(done: Value) -> list[Value]:
                claimed = peek(row, claims)
                piece = claimed - (call - 1) * pieces
                # Raising the count by one claims the piece, unless another thread was quicker.
                # If none is left, asking for 0 changes nothing and wins nothing.
                wanted = where(piece < pieces, claimed + 1, 0)
                before = emit(f"atomicrmw max {plan.at(row, claims)}, {wanted} acq_rel", INT)
                won = before < wanted
                with function.when(won):
                    arguments = ", ".join(map(str, (table, start, stop, piece, workspace)))
                    function.lines.append(f"call void {code.name}({arguments})")
                return [piece + 1 < pieces, done + won]

            return function.loop([done], try_piece)

        def wait(checks: Value) -> list[Value]:
            with function.when(checks > PATIENCE):  # the other thread may be waiting for this core
                function.lines.append(f"call i32 {sched_yield.name}()")
            return [peek(row, FINISHED) < call * parts * pieces, checks + 1]

        with function.when(thread < parts):
            (done,) = function.repeat(0, parts, work_on_part, [function.constant(0, INT)])
            emit(f"atomicrmw add {plan.at(row, FINISHED)}, {done} acq_rel", INT)
        function.loop([function.constant(0, INT)], wait)

    function.repeat(0, length, each_kernel)
    return function
