"""`rltrain eval SWEEP`: scores each run's final policy on episodes that it shares with no seed."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from rltrain.config.commands import EvalCommand
from rltrain.config.saved_runs import command_settings, run_settings
from rltrain.evaluation.grid import Grid, Point
from rltrain.runs import fresh_scores, trust
from rltrain.runs.folder import RunFolder, folders_under
from rltrain.support.errors import BadInput, placed
from rltrain.support.terminal import Terminal

KEYS = ("episodes=", "seed=", "jobs=")


def finished_runs(top: Path) -> list[RunFolder]:
    runs = [f for _, path in folders_under([top]) if (f := RunFolder(path)).holds_run()]
    finished = []
    for run in runs:
        with suppress(BadInput):  # the report lists a damaged run as left out
            finished += [run] if run.read_summary().get("status") == "finished" else []
    if runs and not finished:
        raise BadInput(f"No run in {top} has finished. Repeat its sweep, or give one run's folder.")
    return finished


def score_afresh(folders: list[RunFolder], pairs: list[str]) -> None:
    """Runs with one seed meet the same episodes, and those with another seed other ones."""
    for pair in (pair for pair in pairs if not pair.startswith(KEYS)):
        raise BadInput(f"{pair} is for one run. A sweep takes {', '.join(KEYS)} and nothing else.")
    options = command_settings("eval", EvalCommand, pairs)
    grids = [_grid(folder, options) for folder in folders]
    with closing(Terminal()) as terminal:
        for done, (folder, grid) in enumerate(zip(folders, grids, strict=True), start=1):
            try:
                played = grid.play(terminal.warn, lambda *_: None)
            except Exception as error:
                placed(error, f"in {folder.path},")
                raise
            fresh_scores.write(folder, grid.options.seed, [one.episode.total for one in played])
            terminal.show_if_slow(done, len(folders), "Runs")


def _grid(folder: RunFolder, options: EvalCommand) -> Grid:
    settings, file = run_settings(folder.read_config()), folder.saved_policy("latest").absolute()
    if not settings.env.exists:
        raise BadInput(f"{folder.path} has no environment. Score it alone, with env=.")
    trust.check_playing(folder, settings, [], file)
    first = options.seed + settings.seed * options.episodes % 2**31
    return Grid(file, replace(options, seed=first), [Point({}, settings)], {})
