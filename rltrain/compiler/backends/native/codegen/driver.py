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

# A kernel's row in the plan, in 64-bit words. What threads write has a cache line to itself.
LINE = 8
CODE, TABLE, UNITS, PIECES, PARTS, FINISHED, CLAIMS = 0, 1, 2, 3, 4, LINE, 2 * LINE
PATIENCE = 20_000  # how often a thread checks on a kernel before it offers its core to others


def row_size(threads: int) -> int:
    return CLAIMS + threads * LINE


@cache
def driver(threads: int) -> Function:
    """Every thread calls it on the same plan, which has a row for each kernel."""
    function = Function(POINTER, INT, INT, INT, POINTER, POINTER)
    pointer, length, call, thread, workspace, sched_yield = function.parameters
    plan, emit = Array(pointer, (row_size(threads), 1), torch.int64), function.emit

    def peek(row: Value, column: Value | int) -> Value:
        return emit(f"load atomic i64, {plan.at(row, column)} acquire, align 8", INT)

    def each_kernel(row: Value) -> None:
        code, table = (plan.load(row, i).cast("inttoptr", POINTER) for i in (CODE, TABLE))
        units, parts = plan.load(row, UNITS), plan.load(row, PARTS)

        pieces = plan.load(row, PIECES)

        def work_on_part(turn: Value, done: Value) -> list[Value]:
            part = (thread + turn).binary("", "urem", parts)
            start, stop = ((units * p).binary("", "udiv", parts) for p in (part, part + 1))
            claims = part * LINE + CLAIMS

            def try_piece(done: Value) -> list[Value]:
                claimed = peek(row, claims)
                piece = claimed - (call - 1) * pieces
                # Raising the count by one claims the piece, unless another thread was quicker.
                # If none is left, asking for 0 changes nothing and wins nothing.
                wanted = where(piece < pieces, claimed + 1, 0)
                won = emit(f"atomicrmw max {plan.at(row, claims)}, {wanted} acq_rel", INT) < wanted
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
