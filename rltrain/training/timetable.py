"""When a run logs, evaluates and saves."""

from rltrain.training.run import Run

LONGEST_UNSAVED = 600  # seconds; a slow simulator may take hours for checkpoint.every steps


def is_due(run: Run, task: str, every: int) -> bool:
    """Every so many steps (never, for 0), and once more at the end."""
    last, steps = run.done_at[task], run.collector.steps
    return steps > last and (run.is_over() or (every > 0 and steps // every > last // every))


def note_next_task(run: Run) -> None:
    """Call it when none is due. It only saves asking each of them again at every step."""
    s = run.settings
    every = {"log": s.log.every, "checkpoint": s.checkpoint.every}
    if run.evaluator:
        every["evaluation"] = s.eval.every
    due = ((run.done_at[task] // n + 1) * n for task, n in every.items() if n)
    run.next_task = min(s.steps, *due)


def is_quiet(run: Run) -> bool:
    return run.collector.steps < run.next_task and not _is_long_unsaved(run)


def needs_evaluating(run: Run) -> bool:
    if not (run.evaluator and is_due(run, "evaluation", run.settings.eval.every)):
        return False
    if not (collector := run.collector_to_interrupt()) or run.is_over():
        return True
    # An episode that spans a whole interval is waited for, or none would ever be played out.
    longest = int(collector.episodes.lengths.max()) * collector.plant.size
    return not longest or longest < run.steps - max(run.done_at["evaluation"], 0)


def needs_saving(run: Run) -> bool:
    every = run.settings.checkpoint.every
    is_slow = every > 0 and _is_long_unsaved(run)
    return is_due(run, "checkpoint", 1 if is_slow else every)


def _is_long_unsaved(run: Run) -> bool:
    return run.clock.seconds > run.saved_seconds + LONGEST_UNSAVED
