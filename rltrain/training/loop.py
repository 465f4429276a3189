"""The training loop: it steps the environment, updates the policy, logs, saves and evaluates.

The loop knows no algorithm. It does one thing in each pass, and what is due follows from the run's
state alone. So a run can stop after any pass, and a resumed run goes on where it stopped.
"""

from collections.abc import Callable

from rltrain.envs.sync import SeparateInfos
from rltrain.evaluation.rollout import Score, notices, summarize
from rltrain.support.errors import BadInput, RunFailed
from rltrain.training import resume
from rltrain.training.collector import Monitor
from rltrain.training.run import Run


def interact(run: Run, interrupted: Callable[[], bool]) -> bool:
    """Trains until the run is done (True) or interrupted (False), and saves it either way."""
    schedule = run.schedule
    timetable = run.timetable
    while not interrupted():
        if run.baseline and not run.baseline.returns:
            score_baseline(run, interrupted)
        elif run.callbacks and run.callbacks.waiting:
            run.call_back()
        elif schedule.owed and run.can_update():
            run.update()
        elif run.steps < timetable.next_due and run.clock.seconds <= timetable.save_by:
            run.step()  # No chore can be due yet, so most steps skip the questions below.
        elif timetable.is_log_due(run.steps, run.is_over()):
            run.write_metrics()
        elif timetable.is_checkpoint_due(run.steps, run.is_over(), run.clock.seconds):
            resume.save(run)  # This precedes the evaluation, in which the user's code may fail.
        elif timetable.is_evaluation_due(run.steps, run.is_over(), run.steps_at_stake()):
            evaluate(run, interrupted)
        elif run.is_over():
            _finish(run)
            return True
        else:
            timetable.look_ahead()
            run.step()
    resume.save(run)
    return False


def evaluate(run: Run, interrupted: Callable[[], bool]) -> None:
    """Scores the policy without noise. An interrupted evaluation is due again after a resume."""
    assert run.evaluator
    count = run.settings.eval.episodes
    # The score that ends a run always has all its episodes.
    may_be_last = run.is_over() or run.settings.stop_at_return is not None or bool(run.callbacks)
    run.make_way_for_evaluation()
    with run.clock.paused():
        run.refresh_policy()
        scores = []
        biases = []
        infos = Monitor()
        for episode in run.evaluator.episodes(run.policy, may_be_last):
            if interrupted():
                return
            scores.append(Score.of(episode))
            infos.observe_infos(SeparateInfos(episode.infos))
            if run.evaluator.value:
                biases.append(run.evaluator.bias(run.policy, episode))
            run.status.show_evaluation(len(scores), count)
        _record_scores(run, scores, biases, infos.take_means())
        _record_video(run)


def score_baseline(run: Run, interrupted: Callable[[], bool]) -> None:
    """Scores the controller that `eval.baseline` names, once, on the evaluation's episodes."""
    assert run.baseline
    run.make_way_for_evaluation()
    with run.clock.paused():
        run.baseline.score(interrupted)
    if run.baseline.returns:
        run.sinks.scalars(run.steps, {"eval/baseline": run.baseline.mean})


def _record_scores(
    run: Run, scores: list[Score], biases: list[float], infos: dict[str, float]
) -> None:
    seeds_tried = scores[-1].seed + 1 - run.settings.eval.seed
    run.skipped_evaluations += seeds_tried - len(scores)
    row = summarize(run.steps, scores)
    returns = {score.seed: score.total for score in scores}
    run.results.add(row, returns, run.policy, run.clock.seconds)
    scalars = {
        "eval/return": row.return_mean,
        "eval/baseline": run.baseline.mean if run.baseline else None,
        "eval/length": row.length_mean,
        "eval/success_rate": row.success_rate,
        "q/bias": sum(biases) / len(biases) if biases else None,
        **{f"eval/{tag}": mean for tag, mean in infos.items()},
    }
    run.sinks.scalars(run.steps, {tag: x for tag, x in scalars.items() if x is not None})
    run.timetable.done_at["evaluation"] = run.steps
    if run.callbacks:
        run.callbacks.note("on_evaluation", row._asdict())
    for kind, notice in notices(scores, run.settings.env.wanted_length):
        run.diagnostics.warn_once(kind, notice)


def _record_video(run: Run) -> None:
    if not run.make_video:
        return
    try:
        run.sinks.gif(run.steps, "eval/video", run.make_video())
    except BadInput as error:
        run.diagnostics.warn_once("video", f"Training continues without videos. {error}")


def _finish(run: Run) -> None:
    resume.save(run)
    if not run.updater.updates and run.steps >= run.settings.steps:
        policy = "untrained"
        if run.collector and run.collector.starts_trained:
            policy = f"still that of {run.settings.init_from or 'its start'}"
        raise RunFailed(
            f"the run has made no updates, so its policy is {policy}. Resume it with steps= "
            f"above hparams.warmup_steps plus hparams.update_every{run.schedule.selection.DELAY}."
        )
