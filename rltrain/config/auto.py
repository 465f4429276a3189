"""Chooses the values that the user has left to rltrain: above all, one for each `auto`.

A run's config.yaml holds the numbers, which never change, and lists the keys that were `auto`.

The discount looks a fifth of an episode ahead: gamma = 1 - 5 / length. Where only playing or
reading a log can show that length, gamma stays `auto` until the run starts, so that checking or
showing settings never steps an environment.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from rltrain.config import stored
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.parse import parse
from rltrain.config.problems import problem_of
from rltrain.config.schema import AnyAlgo, Settings
from rltrain.support.files import user_path

SHORTEST = 100  # Shorter episodes count as this long, so gamma is at least 0.95.
LONGEST = 500  # Longer episodes count as this long, so gamma is at most the usual 0.99.
FEWEST_EPISODES = 100  # Replay keeps about this many, so that it spans their starts and goals.
LARGEST_BUFFER = 1_000_000  # This is the size in the TD3 author's code.
MANY_ENVS = 16  # From this many environments in one process on, a step costs little.
# These learn more from two small updates than from one large one, which costs a little less.
TWO_UPDATES = ("td3", "ddpg", "sac", "xqc")
MACHINES_SIGMA = 0.3  # The noise that suits a simulator would move a real machine too far.
USUAL_EPISODES = 10  # This is eval.episodes in train.yaml.
INTERIM_STEPS = 2_000  # These take about a tenth as long as the 5,000 steps of training between.
FEWEST_UPDATES = 10_000  # A large vector environment still gets this many, if its steps allow.


def automatic_keys(values: dict[str, Any]) -> list[str]:
    """Returns the dotted name of each key that `derive` would choose a number for."""
    flat = stored.dotted(values)
    return [name for name in RULES if flat.get(name) == "auto"]


def derive(values: dict[str, Any]) -> Settings:
    """Returns the values as settings, with numbers in place of `auto`. It changes `values`."""
    automatic = automatic_keys(values)
    for name in automatic:
        section, key = name.split(".")
        # A valid stand-in lets the other keys be checked first.
        values[section][key] = "always" if key == "min_q" else 1
    settings = parse(Settings, values)
    source = _warm_start_source(settings)
    if source:
        # The source's weights mean nothing without its normaliser, or with one that it lacked.
        settings = with_value(settings, "network.normalize_obs", source["network"]["normalize_obs"])
    if settings.data.past_actions == "auto" and not can_hide_past_actions(settings):
        settings = with_value(settings, "data.past_actions", True)
    for name in automatic:
        settings = with_value(settings, name, RULES[name](settings))
    return settings


def with_value(settings: Settings, name: str, value: Any) -> Settings:
    """Returns the settings with another value for a key that is named as "section.key"."""
    section, key = name.split(".")
    changed = replace(getattr(settings, section), **{key: value})
    return replace(settings, **{section: changed})


def for_length(length: int) -> float:
    """Returns the discount for episodes of this length."""
    return round(1 - 5 / min(max(length, SHORTEST), LONGEST), 4)


def is_open(settings: Settings) -> bool:
    """Returns whether gamma is still `auto`, because the episodes' length is not known yet."""
    return isinstance(settings.hparams.gamma, str)


def settled(settings: Settings, gamma: float) -> Settings:
    """Returns the settings with a number for the gamma that was open, and what follows from it."""
    settings = with_value(settings, "hparams.gamma", gamma)
    if "hparams.buffer_size" not in (settings.auto or ()):
        return settings
    return with_value(settings, "hparams.buffer_size", _buffer_size(settings))


def for_machine(settings: Settings) -> Settings:
    """Narrows an automatic noise, once the environment has turned out to be a real machine."""
    if not (settings.noise and "noise.sigma" in (settings.auto or ())):
        return settings
    return with_value(settings, "noise.sigma", min(settings.noise.sigma, MACHINES_SIGMA))


def with_camera(settings: Settings) -> Settings:
    """Chooses a camera for dm_control, whose default one stands still and loses the agent."""
    env = settings.env
    given = env.kwargs.get("render_kwargs") or {}
    if not (env.pixels and "dm_control/" in env.id and isinstance(given, dict)):
        return settings
    camera = 2 if "/quadruped" in env.id else 0  # DrQ-v2's authors use these cameras.
    view = {"camera_id": camera, "height": env.pixels, "width": env.pixels} | given
    return with_value(settings, "env.kwargs", env.kwargs | {"render_kwargs": view})


def with_baseline(settings: Settings) -> Settings:
    """Adds the problem's own baseline, unless the user has named another."""
    if settings.eval.baseline or not settings.eval.episodes:
        return settings
    return with_value(settings, "eval.baseline", problem_of(settings.env).baseline)


def can_hide_past_actions(settings: Settings) -> bool:
    """Returns whether data.past_actions may be false. If so, `auto` waits for the log."""
    has_history = settings.env.history > 0 and settings.network.normalize_obs
    return ALGORITHMS[settings.algo.name].offline and has_history and not settings.init_from


def has_several_critics(settings: Settings) -> bool:
    return isinstance(settings.algo, AnyAlgo) and settings.algo.critics > 1


def takes_tanh_penalty(settings: Settings) -> bool:
    """Returns whether the actor is TD3's or DDPG's own, whose output before the tanh is known."""
    return settings.algo.name in ("td3", "ddpg") and not settings.network.actor


def takes_recency(settings: Settings) -> bool:
    """Returns whether the run draws its own transitions, from vectors and without priorities."""
    algorithm = ALGORITHMS[settings.algo.name]
    has_buffer = not (algorithm.offline or algorithm.unrolls or algorithm.sees_pictures)
    return has_buffer and settings.replay.name != "lap"


def _warm_start_source(settings: Settings) -> dict[str, Any] | None:
    """Returns the settings of the run in `init_from`, which may be gone when this one resumes."""
    if not settings.init_from:
        return None
    file = user_path(settings.init_from) / stored.NAME
    return stored.read(file) if file.is_file() else None


def _has_many_envs(settings: Settings) -> bool:
    return settings.env.num_envs >= MANY_ENVS and not settings.env.subprocess


def _gamma(settings: Settings) -> float | str:
    limit = problem_of(settings.env).time_limit()
    if limit:
        return for_length(limit)
    # Measuring the episodes takes random actions, with which a trained policy must not begin.
    source = _warm_start_source(settings)
    return source["hparams"]["gamma"] if source else "auto"


def _update_every(settings: Settings) -> int:
    """Gives a large vector environment four updates for each step of all its environments."""
    if not _has_many_envs(settings):
        return 1
    return max(min(settings.env.num_envs // 4, settings.steps // FEWEST_UPDATES), 1)


def _updates_per_step(settings: Settings) -> int:
    return 2 if settings.algo.name in TWO_UPDATES and not _has_many_envs(settings) else 1


def _batch_size(settings: Settings) -> int:
    """Makes rare updates larger, so that most transitions are still seen several times."""
    if not _has_many_envs(settings):
        return 64 if settings.hparams.updates_per_step > 1 else 128
    if settings.hparams.update_every < 16:
        return 128
    return 256 if settings.hparams.update_every < 128 else 512


def _warmup_steps(settings: Settings) -> int:
    """Takes a twentieth of the run, up to 10,000 steps or, if that is more, 50 per environment."""
    return min(settings.steps // 20, max(10_000, 50 * settings.env.num_envs))


def _critic_warmup(settings: Settings) -> int:
    """Gives a warm start about the updates that a reward takes to travel back over the horizon."""
    if not settings.init_from or is_open(settings):  # Gamma is open if the source is gone.
        return 0
    hparams = settings.hparams
    needed = 2 / min(hparams.tau, 0.05) / max(1 - hparams.gamma**hparams.n_step, 1e-3)
    rounds = max(settings.steps - hparams.warmup_steps, 0) // hparams.update_every
    return min(round(needed), rounds // 3, 10_000)


def _cloning(settings: Settings) -> float:
    """Holds a warm-started actor near its actions, and more firmly if its critics are new."""
    if not settings.init_from:
        return 0.0
    source = _warm_start_source(settings)
    if not source or source["hparams"]["reward_scale"] != settings.hparams.reward_scale:
        return 10.0
    return 0.5 if stored.critics_carry_over(source, asdict(settings)) else 10.0


def _buffer_size(settings: Settings) -> int:
    """Keeps the last third of a run, but at least 100 episodes, and 250 steps per environment.

    An early policy may have run far away. The errors of those transitions are so large that they
    blur the critic where the policy now goes, however seldom they are drawn.
    """
    # This undoes `for_length`, since an episode's length may be known only through gamma.
    length = LONGEST if is_open(settings) else 5 / max(1 - settings.hparams.gamma, 5 / LONGEST)
    steps = max(settings.steps // 3, FEWEST_EPISODES * max(round(length), SHORTEST))
    per_step = 1 + settings.replay.goals if settings.replay.name == "her" else 1
    return max(min(steps * per_step, LARGEST_BUFFER), 250 * settings.env.num_envs)


def _min_q(settings: Settings) -> str:
    """Keeps the minimum where a log is learnt from, since play never corrects its errors there."""
    is_online = settings.algo.name in ("td3", "sac", "xqc") and not settings.data.path
    return "after_termination" if is_online and has_several_critics(settings) else "always"


def _critic_lr(settings: Settings) -> float:
    """Gives TD3 a higher rate, because its delayed targets and the smaller value rise slowly."""
    if settings.init_from:
        return 3e-4
    return 2e-3 if settings.algo.name == "td3" else 1e-3


def _interim_steps(settings: Settings) -> int | None:
    """Shortens only the usual evaluations, and not those that the user or a task has shaped."""
    is_usual = "eval.every" in (settings.auto or ()) and settings.eval.episodes == USUAL_EPISODES
    is_compared = settings.eval.baseline or problem_of(settings.env).baseline
    return INTERIM_STEPS if is_usual and not is_compared else None


def _interval(settings: Settings, steps: int) -> int:
    """Returns `steps` or, for a large vector environment, the steps of that many updates."""
    if not _has_many_envs(settings):
        return steps
    steps_per_update = settings.hparams.update_every // settings.hparams.updates_per_step
    return steps * max(steps_per_update, 1)


# The rules run in this order, so each may read the keys above it.
RULES: dict[str, Callable[[Settings], Any]] = {
    "hparams.gamma": _gamma,
    "hparams.n_step": lambda settings: 1 if settings.replay.name == "her" else 3,
    "hparams.update_every": _update_every,
    "hparams.updates_per_step": _updates_per_step,
    "hparams.batch_size": _batch_size,
    "hparams.warmup_steps": _warmup_steps,
    "hparams.critic_warmup": _critic_warmup,
    "hparams.cloning": _cloning,
    "hparams.buffer_size": _buffer_size,
    "hparams.recency": lambda settings: 2.0 if takes_recency(settings) else 0.0,
    "hparams.min_q": _min_q,
    "hparams.tanh_penalty": lambda settings: 3e-3 if takes_tanh_penalty(settings) else 0.0,
    # High rates and strong noise help a new policy, but they wreck one that is good already.
    "hparams.actor_lr": lambda settings: 1e-4 if settings.init_from else 1e-3,
    "hparams.critic_lr": _critic_lr,
    "noise.sigma": lambda settings: 0.1 if settings.init_from else 0.6,
    # That scale counts Q from a baseline. TD3+BC divides by the smaller Q, so the log pulls less.
    "algo.alpha": lambda settings: 0.1 if settings.hparams.reward_scale == "auto" else 2.5,
    "noise.decay_steps": lambda settings: max(settings.steps - settings.hparams.warmup_steps, 1),
    "eval.every": partial(_interval, steps=5_000),
    "eval.interim_steps": _interim_steps,
    "log.every": partial(_interval, steps=1_000),
    "checkpoint.every": partial(_interval, steps=50_000),
}
