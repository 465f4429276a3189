"""Scores a run's saved policy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from rltrain.api import trust
from rltrain.api.training import with_env
from rltrain.compose.commands import command_settings, run_settings, split_env_keys
from rltrain.compose.overrides import from_python, grid
from rltrain.judge import folder as results
from rltrain.judge.findings import Findings
from rltrain.judge.play import Match, Point
from rltrain.policy import video
from rltrain.policy.load import load_for_run
from rltrain.settings.commands import EvalCommand
from rltrain.storage.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.unwinding import passing_signals_on
from rltrain.tracking.terminal import Terminal

MOST_SETTINGS, MOST_IN_ALL = 1_000, 1_000_000  # of a grid, and its episodes


def evaluate(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    env: Callable[..., Any] | None = None,
) -> list[dict[str, Any]]:
    """Plays a run's policy without noise, and returns the rows of episodes.csv.

    `overrides` are those of `rltrain eval`, and `env` is as for `train`. A row has `controller`,
    each key of a grid, `seed`, `return`, `length`, and then further figures.
    """
    folder = RunFolder.existing(user_path(run))
    with passing_signals_on(), with_env(from_python(overrides), env) as arguments:
        return score(folder, arguments)[0].rows()


def score(
    folder: RunFolder, pairs: list[str], show: Callable[[Findings], None] = lambda _: None
) -> tuple[Findings, dict[str, Path]]:
    """Also returns what it wrote. `show` gets the findings before any writing can fail."""
    match = _match(folder, pairs)
    options, settings = match.options, match.points[0].settings
    to = user_path(options.to) if options.to else None
    if to:
        results.check(to, match)
    policy = load_for_run(match.policy_file, settings)
    with closing(Terminal()) as terminal:
        warned: set[str] = set()

        def warn_once(message: str) -> None:
            if message not in warned:
                warned.add(message)
                terminal.warn(message)

        match.check(policy, warn_once)
        played = match.play(warn_once, partial(terminal.show_if_slow, what="Episodes"))
    findings, written = Findings(match, policy, played), {}
    show(findings)
    if to or options.trace:
        free = results.first_free(to or folder.path / "eval", match, findings)
        if to and free.resolve() != to.resolve():
            warn_once(f"{to} holds other returns for the same request, so these go to {free}.")
        written["page"] = results.write(free, match, findings)
    if options.video:
        written["video"] = match.policy_file.with_suffix(".mp4")
        seed = played[0].episode.seed
        if warning := video.mp4(settings, match.policy_file, seed, written["video"]):
            warn_once(warning)
    return findings, written


def _match(folder: RunFolder, pairs: list[str]) -> Match:
    for_run, others = split_env_keys(pairs)
    options = command_settings("eval", EvalCommand, others)
    most = min(MOST_SETTINGS, MOST_IN_ALL // options.episodes)
    points = [Point(values, run_settings(folder, keys)) for values, keys in grid(for_run, most)]
    if options.render and options.jobs > 1:
        raise BadInput("render=true shows one window, so it cannot use jobs=. Drop one of them.")
    if options.video and len(points) > 1:
        raise BadInput("video=true films one setting, not a grid. Give each key one value.")
    file = folder.saved_policy(options.policy).absolute()
    trust.check(folder, points[0].settings, for_run, (*trust.PLANT, *trust.actor_key(file)))
    return Match(file, options, points)
