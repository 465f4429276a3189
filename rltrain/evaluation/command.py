"""`rltrain eval SWEEP`: scores each run's final policy on episodes that it shares with no seed.

Scores a run's saved policy.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rltrain.config.commands import EvalCommand
from rltrain.config.overrides import (
    apply,
    command_settings,
    expand,
    read,
    run_settings,
    split_env_keys,
)
from rltrain.control.task import PID
from rltrain.evaluation import results as results
from rltrain.evaluation import video
from rltrain.evaluation.grid import Grid, Point
from rltrain.evaluation.results import Findings
from rltrain.runs import scores, trust
from rltrain.runs.folder import RunFolder, folders_under
from rltrain.support.errors import BadInput, placed
from rltrain.support.files import user_path
from rltrain.support.terminal import Terminal

MOST_SETTINGS, MOST_IN_ALL = 1_000, 1_000_000  # of a grid, and its episodes


def score(
    folder: RunFolder, pairs: list[str], show: Callable[[Findings], None] = lambda _: None
) -> tuple[Findings, dict[str, Path]]:
    """Also returns what it wrote. `show` gets the findings before any writing can fail."""
    grid = _grid(folder, pairs)
    options, settings = grid.options, grid.points[0].settings
    to = user_path(options.to) if options.to else None
    if to:
        results.check(to, grid)
    policy = grid.policy(settings)
    with closing(Terminal()) as terminal:
        warned: set[str] = set()

        def warn_once(message: str) -> None:
            if message not in warned:
                warned.add(message)
                terminal.warn(message)

        grid.check(policy)
        played = grid.play(warn_once, partial(terminal.show_if_slow, what="Episodes"))
    findings, written = Findings(grid, policy, played), {}
    if settings.env.plant and not findings.is_grid:
        from rltrain.control.review import Review  # late, as it needs SciPy

        findings.review = Review(grid)
    show(findings)
    if to or options.trace:
        free = results.first_free(to or folder.path / "eval", grid, findings)
        if to and free.resolve() != to.resolve():
            warn_once(f"{to} holds other returns for the same request, so these go to {free}.")
        written["page"] = results.write(free, grid, findings)
    if options.video:
        written["video"] = grid.policy_file.with_suffix(".mp4")
        seed = played[0].episode.seed
        if warning := video.mp4(settings, grid.policy_file, seed, written["video"]):
            warn_once(warning)
    return findings, written


def _grid(folder: RunFolder, pairs: list[str]) -> Grid:
    for_run, others = split_env_keys(pairs)
    for_baseline = [pair for pair in others if pair.lstrip("+").startswith("baseline.")]
    kwargs = apply({}, for_baseline).get("baseline", {})
    options = command_settings("eval", EvalCommand, [p for p in others if p not in for_baseline])
    if kwargs and not options.baseline:
        raise BadInput(f"{for_baseline[0]} needs a class. Name it with baseline=module:Class.")
    most = min(MOST_SETTINGS, MOST_IN_ALL // options.episodes)
    (jobs, swept), config, points = expand(for_run, most), folder.read_config(), []
    for job in dict.fromkeys(map(tuple, jobs)):
        values = {varied.key_or_group: varied.value() for varied in (read(job[i]) for i in swept)}
        points.append(Point(values, run_settings(config, job)))
    if options.render and options.jobs > 1:
        raise BadInput("render=true shows one window, so it cannot use jobs=. Drop one of them.")
    if options.video and len(points) > 1:
        raise BadInput("video=true films one setting, not a grid. Give each key one value.")
    file = folder.saved_policy(options.policy).absolute()
    trust.check_playing(folder, points[0].settings, for_run, file)
    is_task = all(point.settings.env.plant for point in points) and config["env"]["plant"]
    if is_task and options.policy != PID and not any(p.startswith("baseline=") for p in others):
        options = replace(options, baseline=PID)
    return Grid(file, options, points, kwargs)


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
    grids = [_run_grid(folder, options) for folder in folders]
    with closing(Terminal()) as terminal:
        for done, (folder, grid) in enumerate(zip(folders, grids, strict=True), start=1):
            try:
                played = grid.play(terminal.warn, lambda *_: None)
            except Exception as error:
                placed(error, f"in {folder.path},")
                raise
            scores.write(folder, grid.options.seed, [one.episode.total for one in played])
            terminal.show_if_slow(done, len(folders), "Runs")


def _run_grid(folder: RunFolder, options: EvalCommand) -> Grid:
    settings, file = run_settings(folder.read_config()), folder.saved_policy("latest").absolute()
    if not settings.env.exists:
        raise BadInput(f"{folder.path} has no environment. Score it alone, with env=.")
    trust.check_playing(folder, settings, [], file)
    first = options.seed + settings.seed * options.episodes % 2**31
    return Grid(file, replace(options, seed=first), [Point({}, settings)], {})
