"""Replaces `auto` with a number for the keys that follow from the task.

A run's config.yaml holds the numbers, and they never change. No plant is built or played here.

`hparams.gamma=auto`, which follows from the length of an episode.

Where only playing or reading a log can show that length, the key stays `auto` until its run
starts, so that checking or showing settings never moves a plant.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from rltrain.config import stored
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.parse import parse
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.config.stored import critics_carry_over
from rltrain.support.files import user_path

SHORTEST, LONGEST = 100, 500  # episode lengths, beyond which gamma does not change


def for_length(length: int) -> float:
    """Looks a fifth of an episode ahead: from 0.95 to 0.99."""
    return round(1 - 5 / min(max(length, SHORTEST), LONGEST), 4)


def is_open(settings: Settings) -> bool:
    return isinstance(settings.hparams.gamma, str)


def settled(settings: Settings, gamma: float) -> Settings:
    return replace(settings, hparams=replace(settings.hparams, gamma=gamma))


FEWEST_KEPT = 10_000  # steps in replay
LARGE_BATCH = 16  # from so many copies in one process on, steps count as cheap
FEWEST_UPDATES = 10_000  # that a large batch still gets, if its steps allow


def automatic_keys(values: dict[str, Any]) -> list[str]:
    """Returns the dotted name of each key whose value is `auto`."""
    return [f"{section}.{key}" for section, key in _automatic(values)]


def _automatic(values: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (section, key)
        for section, key in (("hparams", "gamma"), *RULES)
        if isinstance(values.get(section), dict) and values[section].get(key) == "auto"
    ]


def derive(values: dict[str, Any]) -> Settings:
    """Puts numbers in place of `auto` in `values`, and returns them as settings."""
    wanted = _automatic(values)
    for section, key in wanted:
        values[section][key] = 1  # a valid stand-in, so that the rest is checked first
    holds = ("noise", "sigma") in wanted and values["noise"].get("name") == "holding"
    if holds and values.get("init_from"):
        values["noise"]["name"] = "pink"  # a trained policy must stay in control
    settings = parse(Settings, values)
    if source := _source(settings):
        # That run's weights mean nothing without its normaliser, or with one that it lacked.
        normalizes = source["network"]["normalize_obs"]
        settings = replace(settings, network=replace(settings.network, normalize_obs=normalizes))
    if settings.data.past_actions == "auto" and not can_hide_past_actions(settings):
        settings = replace(settings, data=replace(settings.data, past_actions=True))
    for section, key in wanted:
        value = _gamma(settings) if key == "gamma" else RULES[section, key](settings)
        values[section][key], part = value, replace(getattr(settings, section), **{key: value})
        settings = replace(settings, **{section: part})
    return settings


def with_camera(settings: Settings) -> Settings:
    """dm_control's own default camera stands still, and the agent runs out of its picture."""
    env = settings.env
    given = env.kwargs.get("render_kwargs") or {}
    if not (env.pixels and "dm_control/" in env.id and isinstance(given, dict)):
        return settings
    camera = 2 if "/quadruped" in env.id else 0  # as DrQ-v2's authors have it
    view = {"camera_id": camera, "height": env.pixels, "width": env.pixels} | given
    return replace(settings, env=replace(env, kwargs=env.kwargs | {"render_kwargs": view}))


def with_baseline(settings: Settings) -> Settings:
    """Adds the problem's own baseline, unless the user has named another."""
    if settings.eval.baseline or not settings.eval.episodes:
        return settings
    baseline = problem_of(settings.env).baseline
    return replace(settings, eval=replace(settings.eval, baseline=baseline))


def can_hide_past_actions(settings: Settings) -> bool:
    """If so, data.past_actions stays `auto` until the log has been read."""
    has_history = settings.env.history > 0 and settings.network.normalize_obs
    return ALGORITHMS[settings.algo.name].offline and has_history and not settings.init_from


def _gamma(settings: Settings) -> float | str:
    if limit := problem_of(settings.env).time_limit():
        return for_length(limit)
    if source := _source(settings):  # a trained policy must not begin with random play
        return source["hparams"]["gamma"]
    return "auto"


def _buffer_size(settings: Settings) -> int:
    """The last third of a long run, and all of a short one, whose rows are scarce.

    Older rows are far from where the policy now goes, and their n-step returns are those of a
    worse policy, so they only blur the critic.
    """
    rows_per_step = 1 + settings.replay.goals if settings.replay.name == "her" else 1
    steps = max(settings.steps // 3, FEWEST_KEPT)
    return max(min(steps * rows_per_step, 1_000_000), 250 * settings.env.num_envs)


def _is_large_batch(settings: Settings) -> bool:
    return settings.env.num_envs >= LARGE_BATCH and not settings.env.subprocess


def _update_every(settings: Settings) -> int:
    """Where steps are cheap, the updates are what takes time: four for each step of all copies."""
    if not _is_large_batch(settings):
        return 1
    return max(min(settings.env.num_envs // 4, settings.steps // FEWEST_UPDATES), 1)


def _batch_size(settings: Settings) -> int:
    """Fewer updates are larger, so that most rows are still seen several times."""
    every = settings.hparams.update_every if _is_large_batch(settings) else 1
    return 128 if every < 16 else 256 if every < 128 else 512


def _interval(steps: int) -> Callable[[Settings], int]:
    """So many steps or, for a large batch, the steps of as many updates."""

    def scaled(s: Settings) -> int:
        per_update = s.hparams.update_every // s.hparams.updates_per_step
        return steps * max(per_update, 1) if _is_large_batch(s) else steps

    return scaled


def _source(settings: Settings) -> dict[str, Any] | None:
    """The settings of the run in `init_from`. It may be gone by the time this one is resumed."""
    file = user_path(settings.init_from or "") / stored.NAME
    return stored.read(file) if settings.init_from and file.is_file() else None


def _cloning(settings: Settings) -> float:
    """A new critic's advice is poor for long, so the actor is held more firmly against it."""
    if not settings.init_from:
        return 0.0
    source = _source(settings)
    if source and source["hparams"]["reward_scale"] == settings.hparams.reward_scale:
        return 0.5 if critics_carry_over(source, asdict(settings)) else 10.0
    return 10.0


def _critic_warmup(settings: Settings) -> int:
    """About as many updates as a reward takes to travel back over the horizon."""
    if not settings.init_from or is_open(settings):  # the latter if that run is gone
        return 0
    h = settings.hparams
    needed = 2 / min(h.tau, 0.05) / max(1 - h.gamma**h.n_step, 1e-3)
    return min(
        round(needed), max(settings.steps - h.warmup_steps, 0) // h.update_every // 3, 10_000
    )


def _critic_lr(settings: Settings) -> float:
    """TD3's smaller of two values rises slowly, which a higher rate makes up for."""
    if settings.init_from:
        return 3e-4
    return 2e-3 if settings.algo.name == "td3" else 1e-3


RULES: dict[tuple[str, str], Callable[[Settings], Any]] = {
    ("hparams", "n_step"): lambda s: 1 if s.replay.name == "her" else 3,
    ("hparams", "update_every"): _update_every,
    ("hparams", "batch_size"): _batch_size,
    ("hparams", "warmup_steps"): lambda s: min(s.steps // 20, max(10_000, 50 * s.env.num_envs)),
    ("hparams", "critic_warmup"): _critic_warmup,
    ("hparams", "cloning"): _cloning,
    ("hparams", "buffer_size"): _buffer_size,
    # Long pushes and high rates help a new policy, but they wreck one that is good already.
    ("hparams", "actor_lr"): lambda s: 1e-4 if s.init_from else 1e-3,
    ("hparams", "critic_lr"): _critic_lr,
    ("noise", "sigma"): lambda s: 0.1 if s.init_from else 0.3,
    # Values that are counted from a baseline are small, which weakens the pull towards a log.
    ("algo", "alpha"): lambda s: 0.1 if s.hparams.reward_scale == "auto" else 2.5,
    ("noise", "decay_steps"): lambda s: max(s.steps - s.hparams.warmup_steps, 1),
    ("eval", "every"): _interval(5_000),
    ("log", "every"): _interval(1_000),
    ("checkpoint", "every"): _interval(50_000),
}
