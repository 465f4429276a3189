"""Makes a report: prints its tables, and writes its page, its figures and its tables.

A report's tables: as cells of text, as CSV and as LaTeX.
"""

import base64
import math
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.config.commands import ReportCommand
from rltrain.report import labels, plots, stable_baselines
from rltrain.report.groups import RETURN, LeftOut, collect
from rltrain.report.names import varying
from rltrain.report.statistics import (
    FEWEST_SEEDS,
    RESAMPLES,
    Aggregates,
    Comparison,
    Estimate,
    Standing,
    across,
    compare,
    normalised,
)
from rltrain.support import files
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing, user_path, write_text
from rltrain.support.pages import CREATOR, page
from rltrain.support.terminal import command, latex, say, say_wrapped, show_table, write_csv

COLUMNS = (
    "environment,setting,seeds,left_out,iqm,iqm_low,iqm_high,"
    "p_leader_beats,p_leader_beats_low,p_leader_beats_high,verdict"
)
MOST_ACROSS_A_PAGE = 4  # columns of figures
STACKED = r"\begin{tabular}[t]{@{}r@{}}%s\\[-2pt]\scriptsize%s\end{tabular}"


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def of_one(comparison: Comparison) -> Table:
    at = comparison.standings[0].group.at
    score = f"IQM at step {at:,} [95%]" if at else "Final IQM [95%]"
    headings = ["Setting", "Seeds", score, "P(leader beats it)"]
    return Table(headings, [_cells(standing) for standing in comparison.standings])


def _cells(standing: Standing) -> list[str]:
    group, score, leader_wins, _ = standing
    left_out = f" (+{len(group.left_out)} left out)" if group.left_out else ""
    seeds = f"{len(group.curves)}{left_out}"
    return [group.label, seeds, estimate(score), estimate(leader_wins, ".2f")]


def overview_table(comparisons: Sequence[Comparison], aggregates: Aggregates) -> Table:
    """Environments by settings, with the aggregates below."""
    labels = sorted({standing.group.label for c in comparisons for standing in c.standings})
    rows = []
    for comparison in comparisons:
        scores = {standing.group.label: standing.score for standing in comparison.standings}
        rows.append([comparison.environment, *(estimate(scores.get(label)) for label in labels)])
    for name in next(iter(aggregates.values()), ()):
        found = (aggregates.get(label, {}).get(name) for label in labels)
        rows.append([f"{name}, normalised", *(estimate(value, ".2f") for value in found)])
    return Table(["Environment", *labels], rows)


def estimate(value: Estimate | None, form: str | None = None) -> str:
    if value is None:
        return ""
    size = abs(value.value)
    form = form or (",.0f" if size >= 1000 else ",.1f" if size >= 10 else ".3g")
    interval = "" if math.isnan(value.low) else f" [{value.low:{form}}, {value.high:{form}}]"
    return f"{value.value:{form}}{interval}"


def across_lines(comparisons: Sequence[Comparison]) -> list[str]:
    return [f"P({a} beats {b}) = {estimate(p, '.2f')}" for a, b, p in across(comparisons)]


def csv_rows(comparisons: Sequence[Comparison], aggregates: Aggregates) -> Iterator[list[Any]]:
    yield COLUMNS.split(",")
    for environment, standings, verdict, _ in comparisons:
        for group, score, leader_wins, _ in standings:
            figures = [*(score or [math.nan] * 3), *(leader_wins or [math.nan] * 3)]
            counts = len(group.curves), len(group.left_out)
            yield [environment, group.label, *counts, *figures, verdict]
    for label, found in aggregates.items():
        yield ["all, normalised", label, "", "", *found["IQM"], "", "", "", ""]


def as_latex(comparisons: Sequence[Comparison], aggregates: Aggregates) -> str:
    """A tabular that needs no package."""
    if len(comparisons) > 1 or aggregates:
        headings, rows = overview_table(comparisons, aggregates)
        rules = {1, 1 + len(comparisons)}
        if len(headings) - 1 > max(MOST_ACROSS_A_PAGE, len(rows)):  # it fits better on its side
            (headings, *rows), rules = map(list, zip(headings, *rows, strict=True)), {1}
        return _tabular([headings, *rows], rules, stacks=True)
    (environment, _, _, baselines), (headings, rows) = comparisons[0], of_one(comparisons[0])
    for name, score in baselines.items():
        rows.append([f"baseline {name}", "", estimate(Estimate(score, math.nan, 0)), ""])
    return _tabular([[environment, *headings[1:]], *rows], {1}, stacks=False)


def _tabular(rows: list[list[str]], rules: set[int], stacks: bool) -> str:
    """`rules` are the rows with a line above. It `stacks` an interval under its figure."""

    def figure(cell: str) -> str:
        value, bracket, interval = cell.partition(" [")
        value, interval = (latex(x).replace("{-}", "$-$") for x in (value, bracket + interval))
        if stacks and interval:
            return STACKED % (value, interval)
        return value + interval

    lines = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline"]
    for number, (label, *cells) in enumerate(rows):
        if number in rules:
            lines.append(r"\hline")
        lines.append(" & ".join([latex(label), *map(figure if number else latex, cells)]) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


PLAIN = ReportCommand(None, RETURN, None, None, None, None, None, 1, None)
FILES = [*(f"report.{kind}" for kind in ("html", "png", "pdf", "svg", "csv", "tex")), "curves.csv"]
HIGHER_IS_BETTER = ("/return", "/success_rate")


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in FILES]


def report(folders: Sequence[Path], to: Path, options: ReportCommand = PLAIN) -> None:
    """If a user's file is in the way, it writes to a folder inside `to`: a sweep must not fail."""
    check_writable(to, "to")
    comparisons, left_out = _compared(folders, options)
    aggregates: Aggregates = {}
    if options.reference and comparisons:
        aggregates = normalised(comparisons, user_path(options.reference))
    overview = None
    if len(comparisons) > 1 or aggregates:
        overview = overview_table(comparisons, aggregates)
    _show(comparisons, overview, left_out, options.metric)
    settings = {s.group.label for comparison in comparisons for s in comparison.standings}
    if options.reference and (lacking := sorted(settings - aggregates.keys())):
        say(f"These lack a score in some environment, and so an aggregate: {'; '.join(lacking)}")
    if not comparisons:
        raise BadInput(f"There are no runs in {', '.join(map(str, folders))}. Check the path.")

    ylabel = options.ylabel or ("Evaluation return" if options.metric == RETURN else options.metric)
    curves, x = plots.Curves(comparisons, ylabel, options.smooth), options.x or "steps"
    png = curves.for_a_screen([options.x] if options.x else list(plots.AXES))
    figures = {"png": png} | curves.for_a_paper(x)
    html = page(
        "report/page.html",
        options=options,
        comparisons=comparisons,
        overview=overview,
        left_out=left_out,
        image=base64.b64encode(png).decode(),
        across=across_lines(comparisons),
        table_of=of_one,
        varying=lambda standings: varying([s.group.config for s in standings if s.group.config]),
        resamples=f"{RESAMPLES:,}",
        fewest_seeds=FEWEST_SEEDS,
    )
    if reason := files.why_kept(files_in(to)):
        to = _free_folder_in(to)
        say(f"\n{reason} It is left as it is, and the report goes to {to}.")
    make_folder(to, "to")
    with files.listed(to, FILES):
        for kind, content in figures.items():
            with replacing(to / f"report.{kind}") as partial:
                partial.write_bytes(content)
        write_text(to / "report.tex", f"% {CREATOR}\n{as_latex(comparisons, aggregates)}")
        write_csv(to / "curves.csv", curves.rows(x))
        write_csv(to / "report.csv", csv_rows(comparisons, aggregates))
        write_text(to / "report.html", html)
    say(f"\nWrote {to / 'report.html'}")
    say("Beside it are report.png, .pdf, .svg, .csv and .tex, and curves.csv.")
    groups = (s.group for comparison in comparisons for s in comparison.standings if s.score)
    if not options.at and any(group.shared_error for group in groups):
        say("All seeds were scored from the same few starts. For sharper figures, on fresh ones:")
        for folder in folders:
            say(command("rltrain", "eval", str(folder)))


def _compared(
    folders: Sequence[Path], options: ReportCommand
) -> tuple[list[Comparison], list[LeftOut]]:
    environments, left_out = collect(folders, options.metric, options.at)
    if options.metric == RETURN and environments:
        left_out += stable_baselines.add_rivals(environments, folders, options.at)
    if options.labels and environments:
        for setting, label in labels.rename(environments, options.labels).items():
            say(f"{label} stands for {setting}")
    better = options.better or ("higher" if options.metric.endswith(HIGHER_IS_BETTER) else None)
    return [compare(name, groups, better) for name, groups in environments.items()], left_out


def _show(
    comparisons: list[Comparison], overview: Table | None, left_out: list[LeftOut], tag: str
) -> None:
    for comparison in comparisons:
        fresh = ", on fresh episodes" if comparison.standings[0].group.is_fresh else ""
        say(f"\n{comparison.environment}{fresh if tag == RETURN else f': {tag}'}")
        show_table(*of_one(comparison))
        say_wrapped(comparison.verdict)
    if overview:
        say("")
        show_table(*overview)
    if lines := across_lines(comparisons):
        say("\n  ".join(["\nAveraged over the environments:", *lines]))
    if left_out:
        say("\n  ".join(["\nLeft out:", *(f"{r.path}: {r.status}. {r.reason}" for r in left_out)]))


def _free_folder_in(parent: Path) -> Path:
    folders = (parent / f"report-{n}" for n in count(2))
    return next(f for f in folders if not f.is_file() and not files.why_kept(files_in(f)))
