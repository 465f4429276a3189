"""`rltrain eval` scores a run's policy, or each run of a sweep, and prints what it finds."""

from rltrain.cli.arguments import split_paths, split_run
from rltrain.evaluation import command
from rltrain.evaluation.paired import Mean
from rltrain.evaluation.results import Findings
from rltrain.evaluation.rollout import summarize
from rltrain.runs.folder import RunFolder
from rltrain.support import search
from rltrain.support.errors import FailsTask
from rltrain.support.terminal import number, say, say_wrapped, show_table


@search.command()
def main(arguments: list[str]) -> int:
    paths, pairs = split_paths(arguments)
    is_sweep = len(paths) == 1 and paths[0].is_dir() and not RunFolder(paths[0]).config.exists()
    runs = command.finished_runs(paths[0]) if is_sweep else []
    if runs:
        from rltrain.report.report import report  # The import is late, since it needs SciPy.

        command.score_sweep(runs, pairs)
        report(paths, to=paths[0])
        return 0
    folder, pairs = split_run("eval", arguments)
    findings, written = command.score(folder, pairs, show=_show, say=say)
    for kind, path in written.items():
        say(f"  {kind:10}{path}")
    return 0 if findings.passes else FailsTask.exit_code


def _show(findings: Findings) -> None:
    seeds = [one.episode.seed for one in findings.played]
    say(findings.title)
    say(f"  episodes  {findings.options.episodes}, reset seeds {min(seeds)} to {max(seeds)}")
    if findings.needs_table:
        show_table(*findings.table())
        say_wrapped(findings.verdict())
    else:
        _show_means(findings)
    for notice in [*findings.changes, *findings.notices()]:
        say(notice)


def _show_means(findings: Findings) -> None:
    row = summarize(0, [one.episode for one in findings.played])
    mean = number(row.return_mean)
    interval = Mean.of(findings.returns("policy")).interval()
    if interval:
        mean += f" (95% interval {interval}; standard deviation {number(row.return_std)})"
    say(f"  return    {mean}")
    say(f"  length    {row.length_mean:,.1f}")
    if row.success_rate is not None:
        say(f"  success   {row.success_rate:.0%}")
