"""Makes a report: prints its tables, and writes its page, its figures and its tables."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from rltrain.config.commands import ReportCommand
from rltrain.evaluation.report import labels, pages, plots
from rltrain.evaluation.report.comparison import compare
from rltrain.evaluation.report.groups import RETURN, collect
from rltrain.evaluation.report.style import CREATOR
from rltrain.support import outputs
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing, write_text
from rltrain.support.terminal import say, say_wrapped, show_table
from rltrain.support.text import write_csv

PLAIN = ReportCommand(None, RETURN, None, None, None, None)
FILES = [*(f"report.{kind}" for kind in ("html", "png", "pdf", "svg", "csv", "tex")), "curves.csv"]
HIGHER_IS_BETTER = ("/return", "/success_rate")


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in FILES]


def report(folders: Sequence[Path], to: Path, options: ReportCommand = PLAIN) -> None:
    """If a user's file is in the way, it writes to a folder inside `to`: a sweep must not fail."""
    check_writable(to, "to")
    environments, left_out = collect(folders, options.metric)
    if options.labels and environments:
        for setting, label in labels.rename(environments, options.labels).items():
            say(f"{label} stands for {setting}")
    better = options.better or ("higher" if options.metric.endswith(HIGHER_IS_BETTER) else None)
    comparisons = [compare(name, groups, better) for name, groups in environments.items()]
    for comparison in comparisons:
        metric = "" if options.metric == RETURN else f": {options.metric}"
        say(f"\n{comparison.environment}{metric}")
        show_table(pages.HEADINGS, [pages.cells(standing) for standing in comparison.standings])
        say_wrapped(comparison.verdict)
    if lines := pages.across_lines(comparisons):
        say("\n  ".join(["\nAveraged over the environments:", *lines]))
    if left_out:
        say("\n  ".join(["\nLeft out:", *(f"{r.path}: {r.status}. {r.reason}" for r in left_out)]))
    if not comparisons:
        raise BadInput(f"There are no runs in {', '.join(map(str, folders))}. Check the path.")

    ylabel = options.ylabel or ("Evaluation return" if options.metric == RETURN else options.metric)
    png = plots.curves_png(comparisons, ylabel, [options.x] if options.x else list(plots.AXES))
    figures = {"png": png} | plots.for_a_paper(comparisons, ylabel, options.x or "steps")
    if reason := outputs.why_kept(files_in(to)):
        to = _free_folder_in(to)
        say(f"\n{reason} It is left as it is, and the report goes to {to}.")
    make_folder(to, "to")
    with outputs.listed(to, FILES):
        for kind, content in figures.items():
            with replacing(to / f"report.{kind}") as partial:
                partial.write_bytes(content)
        write_text(to / "report.tex", f"% {CREATOR}\n{pages.as_latex(comparisons)}")
        write_csv(to / "curves.csv", plots.curve_rows(comparisons, options.x or "steps"))
        write_csv(to / "report.csv", pages.table_rows(comparisons))
        write_text(to / "report.html", pages.as_html(comparisons, left_out, png, options.metric))
    say(f"\nWrote {to / 'report.html'}")
    say("Beside it are report.png, .pdf, .svg, .csv and .tex, and curves.csv.")


def _free_folder_in(parent: Path) -> Path:
    folders = (parent / f"report-{n}" for n in count(2))
    return next(f for f in folders if not f.is_file() and not outputs.why_kept(files_in(f)))
