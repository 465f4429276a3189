"""Makes a report: prints its tables, and writes its page, its figures and its tables."""

import base64
from collections.abc import Sequence
from pathlib import Path

from rltrain.config.commands import ReportCommand
from rltrain.report import names, plots, stable_baselines, tables
from rltrain.report.comparison import FEWEST_SEEDS, Aggregates, Comparison, compare, normalised
from rltrain.report.groups import RETURN, LeftOut, collect
from rltrain.report.statistics import RESAMPLES
from rltrain.support import files
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing, user_path, write_text
from rltrain.support.pages import CREATOR, page
from rltrain.support.terminal import command, say, say_wrapped, show_table, write_csv

DEFAULTS = ReportCommand(
    to=None,
    metric=RETURN,
    better=None,
    x=None,
    labels=None,
    ylabel=None,
    at=None,
    smooth=1,
    reference=None,
)
FILES = [*(f"report.{kind}" for kind in ("html", "png", "pdf", "svg", "csv", "tex")), "curves.csv"]
HIGHER_IS_BETTER = ("/return", "/success_rate")  # Metrics with these endings need no `better=`.


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in FILES]


def report(folders: Sequence[Path], to: Path, options: ReportCommand = DEFAULTS) -> None:
    """Reports on all runs under the folders.

    If a user's file is in the way, the report goes to a folder inside `to`, so that a sweep does
    not fail at its very end.
    """
    check_writable(to, "to")
    comparisons, left_out = _compared(folders, options)
    aggregates: Aggregates = {}
    if options.reference and comparisons:
        aggregates = normalised(comparisons, user_path(options.reference))
    overview = None
    if len(comparisons) > 1 or aggregates:
        overview = tables.overview(comparisons, aggregates)
    _show(comparisons, overview, left_out, options.metric)
    if not comparisons:
        raise BadInput(f"There are no runs in {', '.join(map(str, folders))}. Check the path.")
    settings = {s.group.label for comparison in comparisons for s in comparison.standings}
    lacking = sorted(settings - aggregates.keys())
    if options.reference and lacking:
        say(
            "These settings lack a score in some environment, and so have no aggregate: "
            f"{'; '.join(lacking)}"
        )

    ylabel = options.ylabel or ("Evaluation return" if options.metric == RETURN else options.metric)
    curves = plots.Curves(comparisons, ylabel, options.smooth)
    x = options.x or "steps"
    png = curves.for_a_screen([options.x] if options.x else list(plots.AXES))
    figures = {"png": png} | curves.for_a_paper(x)
    html = page(
        "report/page.html",
        options=options,
        comparisons=comparisons,
        overview=overview,
        left_out=left_out,
        image=base64.b64encode(png).decode(),
        across=tables.across_lines(comparisons),
        ranking=tables.ranking,
        varying=_varying_keys,
        resamples=f"{RESAMPLES:,}",
        fewest_seeds=FEWEST_SEEDS,
    )
    reason = files.why_kept(files_in(to))
    if reason:
        to = files.free_folder(to, files_in, stem=to / "report")
        say(f"\n{reason} That file is left as it is, and the report goes to {to}.")
    make_folder(to, "to")
    with files.listed(to, FILES):
        for kind, content in figures.items():
            with replacing(to / f"report.{kind}") as partial:
                partial.write_bytes(content)
        write_text(to / "report.tex", f"% {CREATOR}\n{tables.as_latex(comparisons, aggregates)}")
        write_csv(to / "curves.csv", curves.rows(x))
        write_csv(to / "report.csv", tables.csv_rows(comparisons, aggregates))
        write_text(to / "report.html", html)
    say(f"\nWrote {to / 'report.html'}")
    say("Beside it are report.png, .pdf, .svg, .csv and .tex, and curves.csv.")
    groups = (group for comparison in comparisons for group in comparison.scored)
    if not options.at and any(group.shared_error for group in groups):
        say(
            "All seeds were evaluated on the same few episodes. To narrow the intervals with fresh "
            "episodes:"
        )
        for folder in folders:
            say(command("rltrain", "eval", str(folder)))


def _compared(
    folders: Sequence[Path], options: ReportCommand
) -> tuple[list[Comparison], list[LeftOut]]:
    environments, left_out = collect(folders, options.metric, options.at)
    if options.metric == RETURN and environments:
        left_out += stable_baselines.add_rivals(environments, folders, options.at)
    if options.labels and environments:
        for setting, label in names.rename(environments, options.labels).items():
            say(f"Renamed {setting} to {label}.")
    better = options.better or ("higher" if options.metric.endswith(HIGHER_IS_BETTER) else None)
    return [compare(name, groups, better) for name, groups in environments.items()], left_out


def _show(
    comparisons: list[Comparison],
    overview: tables.Table | None,
    left_out: list[LeftOut],
    metric: str,
) -> None:
    for comparison in comparisons:
        heading = comparison.environment
        if metric != RETURN:
            heading += f": {metric}"
        elif comparison.standings[0].group.is_fresh:
            heading += ", on fresh episodes"
        say(f"\n{heading}")
        show_table(*tables.ranking(comparison))
        say_wrapped(comparison.verdict)
    if overview:
        say("")
        show_table(*overview)
    chances = tables.across_lines(comparisons)
    if chances:
        say("\n  ".join(["\nAveraged over the environments:", *chances]))
    if left_out:
        say("\nLeft out:")
        for run in left_out:
            say(f"  {run.path}: {run.status}. {run.reason}")


def _varying_keys(comparison: Comparison) -> list[str]:
    return names.varying([s.group.config for s in comparison.standings if s.group.config])
