"""Carries out `rltrain eval`, on one run or on all runs of a sweep."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from rltrain.config.commands import EvalCommand
from rltrain.config.overrides import (
    apply,
    command_settings,
    expand,
    read,
    run_settings,
    split_env_keys,
)
from rltrain.config.problems import BUILT_IN, problem_class, problem_of
from rltrain.evaluation import output, video
from rltrain.evaluation.grid import Grid, Point
from rltrain.evaluation.results import Findings, GridFindings
from rltrain.runs import changes, origin, provenance, scores, trust
from rltrain.runs.folder import RunFolder, folders_under
from rltrain.support.errors import BadInput, placed
from rltrain.support.files import user_path
from rltrain.support.terminal import Terminal

# A larger grid is refused as a slip of the hand, before it fills the memory.
MOST_POINTS = 1_000
MOST_EPISODES = 1_000_000
SWEEP_KEYS = ("episodes=", "seed=", "jobs=")


def score(
    folder: RunFolder,
    pairs: list[str],
    show: Callable[[Findings], None] = lambda _: None,
    say: Callable[[str], None] = lambda _: None,
) -> tuple[Findings, dict[str, Path]]:
    """Scores a run's saved policy, and returns the findings and the files that were written.

    `show` gets the findings before any writing can fail, and `say` any advice before that.
    """
    grid = _read_request(folder, pairs, say)
    options = grid.options
    settings = grid.points[0].settings
    to = user_path(options.to) if options.to else None
    if to:
        output.check(to, grid)
    policy = grid.policy(settings)
    is_typed = "env" in origin.typed_keys(pairs)
    by_id = {point.settings.env.id: point.settings for point in grid.points}
    notices = [changes.notices(folder, each, policy.step, is_typed) for each in by_id.values()]
    grid = replace(grid, changes=tuple(chain(*notices)))
    with closing(Terminal()) as terminal:
        warn_once = cache(terminal.warn)
        grid.check(policy)
        played = grid.play(warn_once, partial(terminal.show_if_slow, what="Episodes"))
    if grid.points[0].values:
        findings = GridFindings(grid, policy, played)
    else:
        findings = problem_of(settings.env).part("findings")(grid, policy, played)
    show(findings)

    written = {}
    if to or options.trace:
        free = output.first_free(to or folder.path / "eval", grid, findings)
        if to and free.resolve() != to.resolve():
            warn_once(
                f"{to} holds other returns for the same request, so the new results go to {free}."
            )
        written["page"] = output.write(free, grid, findings)
    if options.video:
        written["video"] = grid.policy_file.with_suffix(".mp4")
        warning = video.mp4(settings, grid.policy_file, played[0].episode.seed, written["video"])
        if warning:
            warn_once(warning)
    return findings, written


def _read_request(folder: RunFolder, pairs: list[str], say: Callable[[str], None]) -> Grid:
    """Sorts the `key=value` pairs into those of the run, the baseline's class and the command."""
    for_run, others = split_env_keys(pairs)
    for_baseline = [pair for pair in others if pair.lstrip("+").startswith("baseline.")]
    for_command = [pair for pair in others if pair not in for_baseline]
    kwargs = apply({}, for_baseline).get("baseline", {})
    options = command_settings("eval", EvalCommand, for_command)
    if kwargs and not options.baseline:
        raise BadInput(f"{for_baseline[0]} needs a class. Name it with baseline=module:Class.")

    jobs, swept = expand(for_run, min(MOST_POINTS, MOST_EPISODES // options.episodes))
    config = folder.read_config()
    origin.follow(folder, pairs)
    points = []
    for job in dict.fromkeys(map(tuple, jobs)):  # A value that is listed twice is played once.
        varied = [read(job[i]) for i in swept]
        values = {override.key_or_group: override.value() for override in varied}
        points.append(Point(values, run_settings(config, job)))
    if options.render and options.jobs > 1:
        raise BadInput("render=true shows one window, so it cannot use jobs=. Drop one of them.")
    if options.video and len(points) > 1:
        raise BadInput("video=true records one setting, not a grid. Give each key one value.")

    file = folder.saved_policy(options.policy).absolute()
    for note in provenance.missing_files(folder, points[0].settings):
        say(note)
    trust.check_playing(folder, points[0].settings, pairs, file)
    names_baseline = any(pair.startswith("baseline=") for pair in for_command)
    if not names_baseline and options.policy not in BUILT_IN:
        options = replace(options, baseline=_usual_baseline(config, points) or options.baseline)
    return Grid(file, options, points, kwargs)


def _usual_baseline(config: dict[str, Any], points: list[Point]) -> str | None:
    """Returns the baseline of the problem that was trained on, if every point has it too."""
    baseline = problem_class(config["env"]).baseline
    is_shared = all(problem_of(point.settings.env).baseline == baseline for point in points)
    return baseline if is_shared else None


def finished_runs(top: Path) -> list[RunFolder]:
    """Returns the finished runs under a folder. Raises if it has runs and none has finished."""
    folders = [RunFolder(path) for _, path in folders_under([top])]
    runs = [folder for folder in folders if folder.holds_run()]
    finished = []
    for run in runs:
        with suppress(BadInput):  # The report lists a damaged run as left out.
            if run.read_summary().get("status") == "finished":
                finished.append(run)
    if runs and not finished:
        raise BadInput(
            f"No run in {top} has finished. Repeat the sweep's command, or give one run folder."
        )
    return finished


def score_sweep(folders: list[RunFolder], pairs: list[str]) -> None:
    """Scores each run's final policy, and writes the returns into the run's folder.

    Runs with the same training seed meet the same episodes, and other runs meet other episodes.
    """
    for pair in pairs:
        if not pair.startswith(SWEEP_KEYS):
            keys = ", ".join(SWEEP_KEYS)
            raise BadInput(f"{pair} is for one run. A sweep takes {keys} and nothing else.")
    options = command_settings("eval", EvalCommand, pairs)
    grids = [_request_in_sweep(folder, options) for folder in folders]
    with closing(Terminal()) as terminal:
        for done, (folder, grid) in enumerate(zip(folders, grids, strict=True), start=1):
            origin.follow(folder)
            settings = grid.points[0].settings
            for notice in changes.notices(folder, settings, math.inf, is_typed=False):
                terminal.warn(f"{folder.path}: {notice}")
            try:
                played = grid.play(terminal.warn, progress=lambda *_: None)
            except Exception as error:
                placed(error, f"in {folder.path},")
                raise
            scores.write(folder, grid.options.seed, [one.episode.total for one in played])
            terminal.show_if_slow(done, len(folders), "Runs")


def _request_in_sweep(folder: RunFolder, options: EvalCommand) -> Grid:
    settings = run_settings(folder.read_config())
    file = folder.saved_policy("latest").absolute()
    if not settings.env.exists:
        raise BadInput(f"{folder.path} has no environment. Evaluate it alone, with env=.")
    trust.check_playing(folder, settings, [], file)
    first_seed = options.seed + settings.seed * options.episodes % 2**31
    return Grid(file, replace(options, seed=first_seed), [Point({}, settings)], baseline_kwargs={})
