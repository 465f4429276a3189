"""Functions over a program. None of them runs it or touches a tensor."""

from collections import defaultdict

from rltrain.compiler.program import Op, Program, View, substitute


def reuse_scratch(program: Program) -> Program:
    """Puts new results where dead ones lay. That keeps them cached, but fixes the order."""
    used = [
        {v.buffer for v in op.reads + op.writes if program.buffers[v.buffer].storage is None}
        for op in program.ops
    ]
    last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    free: dict[int, list[int]] = defaultdict(list)  # by size
    homes: dict[int, int] = {}
    for i, buffers in enumerate(used):
        for buffer in buffers - homes.keys():
            spares = free[program.buffers[buffer].size]
            homes[buffer] = spares.pop() if spares else buffer
        for buffer in buffers:
            if last_use[buffer] == i:
                free[program.buffers[buffer].size].append(homes[buffer])

    def moved(view: View) -> View:
        return view._replace(buffer=homes.get(view.buffer, view.buffer))

    return program._replace(ops=[Op(*substitute(op, View, moved)) for op in program.ops])


def dependencies(program: Program) -> list[set[int]]:
    """For each operator, the earlier ones that it must follow."""
    history: dict[int, list[tuple[int, View, bool]]] = defaultdict(list)
    needs: list[set[int]] = [set() for _ in program.ops]
    draws: list[int] = []  # which numbers a draw gets depends on those before it
    for i, op in enumerate(program.ops):
        if "generator" in op.kwargs:
            needs[i].update(draws[-1:])
            draws.append(i)
        for view in op.reads + op.writes:
            writes = view in op.writes
            for j, other, wrote in history[view.buffer]:
                if j < i and (writes or wrote) and view.overlaps(other):
                    needs[i].add(j)
            history[view.buffer].append((i, view, writes))
    return needs


def assign_lanes(program: Program, count: int) -> list[tuple[int, list[int]]]:
    """Spreads the operators over `count` queues that run side by side.

    Gives each operator its lane, and the operators in other lanes that it waits for.
    """
    plan: list[tuple[int, list[int]]] = []
    tails = [-1] * count
    after: dict[int, set[int]] = {-1: set()}  # each op, with all that is sure to precede it
    for op, needs in enumerate(dependencies(program)):
        known = set().union(*(after[need] for need in needs))
        # Behind one that it must follow anyway, else in the lane that has been idle longest.
        lane = tails.index(max(known.intersection(tails), default=min(tails)))
        after[op], waits = after[tails[lane]] | {op}, []
        for need in sorted(needs, reverse=True):
            if need not in after[op]:
                waits.append(need)
                after[op] |= after[need]
        tails[lane] = op
        plan.append((lane, waits))
    return plan
