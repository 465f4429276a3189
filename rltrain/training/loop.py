"""The interaction loop. It knows no algorithm.

When a run logs, evaluates and saves.

Scores a run's policy and its baseline, and records the scores.
"""

from collections.abc import Callable

from rltrain.evaluation.rollout import Score, notices, summarize
from rltrain.support.errors import BadInput, RunFailed
from rltrain.training import resume
from rltrain.training.run import Run


def score_baseline(run: Run, interrupted: Callable[[], bool]) -> None:
    assert run.baseline
    _make_way(run)
    with run.clock.left_out():
        run.baseline.score(interrupted)
    if run.baseline.returns:
        run.sinks.scalars(run.steps, {"eval/baseline": run.baseline.mean})


def evaluate(run: Run, interrupted: Callable[[], bool]) -> None:
    assert run.evaluator
    seed, count = run.settings.eval.seed, run.settings.eval.episodes
    _make_way(run)
    with run.clock.left_out():
        run.refresh_policy()
        scores, biases = [], []
        for episode in run.evaluator.episodes(run.policy):
            if interrupted():
                return  # still due when the run is resumed
            scores.append(Score.of(episode))
            if run.evaluator.value:
                biases.append(run.evaluator.bias(run.policy, episode))
            run.status.show_evaluation(len(scores), count)
        run.skipped_evaluations += scores[-1].seed + 1 - seed - count
        row = summarize(run.steps, scores)
        returns = {score.seed: score.total for score in scores}
        run.results.add(row, returns, run.policy, run.clock.seconds)
        scalars = {
            "eval/return": row.return_mean,
            "eval/baseline": run.baseline.mean if run.baseline else None,
            "eval/length": row.length_mean,
            "eval/success_rate": row.success_rate,
            "q/bias": sum(biases) / count if biases else None,
        }
        run.sinks.scalars(run.steps, {k: v for k, v in scalars.items() if v is not None})
        run.done_at["evaluation"] = run.steps
        for kind, notice in notices(scores, run.settings.env.wanted_length):
            run.diagnostics.once(kind, notice)
        _film(run)


def _make_way(run: Run) -> None:
    if collector := run.collector_to_interrupt():
        collector.give_up(collector.plant.all_copies)


def _film(run: Run) -> None:
    try:
        if run.film:
            run.sinks.gif(run.steps, "eval/video", run.film())
    except BadInput as error:
        run.diagnostics.once("video", f"Training goes on without videos. {error}")


LONGEST_UNSAVED = 600  # seconds; a slow simulator may take hours for checkpoint.every steps


def is_due(run: Run, task: str, every: int) -> bool:
    """Every so many steps (never, for 0), and once more at the end."""
    last, steps = run.done_at[task], run.steps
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
    return run.steps < run.next_task and not _is_long_unsaved(run)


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


def interact(run: Run, interrupted: Callable[[], bool]) -> bool:
    """Trains until the run is done (True) or interrupted (False), and saves it either way.

    What is due follows from the run's state alone, so a resumed run goes on where it stopped.
    """
    settings, collector, learner, schedule = run.settings, run.collector, run.learner, run.schedule
    while not interrupted():
        if run.baseline and not run.baseline.returns:
            score_baseline(run, interrupted)
        elif schedule.owed and run.can_update():
            sigma = collector.sigma if collector else 0.0
            learner.update(schedule.progress(run.steps, settings.steps), sigma)
            schedule.owed -= 1
        elif is_quiet(run):
            run.step()
        elif is_due(run, "log", settings.log.every):
            run.write_metrics()
        elif needs_saving(run):  # before evaluation, which runs the user's code
            resume.save(run)
        elif needs_evaluating(run):
            evaluate(run, interrupted)
        elif run.is_over():
            _finish(run)
            return True
        else:
            note_next_task(run)
            run.step()
    resume.save(run)
    return False


def _finish(run: Run) -> None:
    resume.save(run)
    if not run.learner.updates and run.steps >= run.settings.steps:
        raise RunFailed(
            "the run has made no updates, so its policy is untrained. Resume it with steps= "
            f"above hparams.warmup_steps plus hparams.update_every{run.schedule.selection.DELAY}."
        )
