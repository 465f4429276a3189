"""rltrain eval."""

from rltrain.cli.arguments import split_paths, split_run
from rltrain.evaluation import command
from rltrain.evaluation.command import score
from rltrain.evaluation.paired import Mean
from rltrain.evaluation.results import Findings
from rltrain.evaluation.rollout import summarize
from rltrain.runs import provenance
from rltrain.runs.folder import RunFolder
from rltrain.support.terminal import number, say, say_wrapped, show_table


def main(arguments: list[str]) -> int:
    paths, pairs = split_paths(arguments)
    is_sweep = len(paths) == 1 and paths[0].is_dir() and not RunFolder(paths[0]).config.exists()
    if is_sweep and (runs := command.finished_runs(paths[0])):
        from rltrain.report.report import report  # late, as it needs SciPy

        command.score_afresh(runs, pairs)
        report(paths, to=paths[0])
        return 0
    folder, pairs = split_run("eval", arguments)
    for note in provenance.missing_files(folder):
        say(note)
    _, written = score(folder, pairs, show=_show)
    for kind, path in written.items():
        say(f"  {kind:10}{path}")
    return 0


def _show(findings: Findings) -> None:
    seeds = [one.episode.seed for one in findings.played]
    say(findings.title)
    say(f"  episodes  {findings.options.episodes}, reset seeds {min(seeds)} to {max(seeds)}")
    if findings.is_grid:
        show_table(*findings.grid_table())
    elif findings.review:
        show_table(*findings.review.table())
    elif findings.options.baseline:
        show_table(*findings.means_table())
    else:
        _show_policy(findings)
    if findings.is_grid or findings.review or findings.options.baseline:
        say_wrapped(findings.verdict())
    for notice in findings.notices():
        say(notice)


def _show_policy(findings: Findings) -> None:
    row = summarize(0, [one.episode for one in findings.played])
    spread = ""
    if interval := Mean.of(findings.returns("policy", 0)).interval():
        spread = f" (95% interval {interval}; standard deviation {number(row.return_std)})"
    say(f"  return    {number(row.return_mean)}{spread}")
    say(f"  length    {row.length_mean:,.1f}")
    if row.success_rate is not None:
        say(f"  success   {row.success_rate:.0%}")
