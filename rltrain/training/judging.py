"""Scores a run's policy and its baseline, and records the scores."""

from collections.abc import Callable

from rltrain.evaluation.scores import Score, notices, summarize
from rltrain.support.errors import BadInput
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
