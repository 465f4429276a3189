"""Turns plain values into settings, and refuses those that cannot work together."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, fields
from operator import attrgetter
from typing import Any

from rltrain.config.algorithms import ALGORITHMS, FOR_LOGS, FOR_MODELS, FOR_PICTURES
from rltrain.config.auto import (
    SHORTEST,
    automatic_keys,
    can_hide_past_actions,
    derive,
    for_length,
    is_open,
    with_baseline,
    with_camera,
)
from rltrain.config.parse import by_name, keys, parse
from rltrain.config.problems import (
    problem_of,
)
from rltrain.config.schema import Algo, AnyAlgo, Settings
from rltrain.config.stored import OPERATIONAL, differences, dotted
from rltrain.support.errors import BadInput

MOST_PROCESSES = 512
NEED_EVALUATION = ("stop_at_return", "eval.video", "eval.baseline", "checkpoint.keep_policies")
LONGEST_SUM = 1_000  # steps; each is a pass over the log, or a part of every update


def validate(values: dict[str, Any], is_stored: bool = False) -> Settings:
    """Settings that a run has stored are taken as they are, whatever a new run would be told."""
    values = copy.deepcopy(values)
    _gather_own_keys(values.get("algo"))
    name = str(dotted(values).get("algo.name"))
    if name in ALGORITHMS and not ALGORITHMS[name].adds_noise and values.get("noise") is not None:
        raise BadInput(f"algo={name} adds no noise, so the noise keys mean nothing. Drop them.")
    if name == FOR_MODELS and values["algo"].get("_target_"):
        raise BadInput(f"algo={name} has no variants. Add the algo= that your agent builds on.")
    if not is_stored:
        values["auto"] = automatic_keys(values)
    settings = derive(values)
    for conflict in _conflicts(settings):
        raise BadInput(conflict)
    if is_stored:
        return settings
    _refuse_idle(settings)
    _refuse_unsuited(settings)
    return with_baseline(with_camera(settings))


def _refuse_idle(settings: Settings) -> None:
    steps, warmup = settings.steps, settings.hparams.warmup_steps
    if steps <= warmup:
        raise BadInput(
            f"All {steps:,} steps would be warm-up, so nothing would be learnt. Raise steps, or "
            f"lower hparams.warmup_steps from {warmup:,}."
        )


def _refuse_unsuited(s: Settings) -> None:
    """A policy may be scored on a plant from which its algorithm could not have learnt."""
    problem = problem_of(s.env)
    if ALGORITHMS[s.algo.name].unrolls and not problem.has_gradients:
        raise BadInput(
            f"algo={s.algo.name} needs a task file whose plant is equations, a linear system or a "
            "fitted model. Use algo=td3, or make a model from a log with rltrain fit."
        )
    problem.refuse_unsuited(s)


def _gather_own_keys(algo: Any) -> None:
    """With `algo._target_`, a key that the algorithm lacks is the user's class's."""
    if isinstance(algo, dict) and algo.get("_target_") and isinstance(algo["kwargs"], dict):
        known = dict(keys(by_name(Algo).get(str(algo.get("name")), AnyAlgo)))
        for key in [key for key in algo if key not in (*known, "name") and algo[key] is not None]:
            algo["kwargs"][key] = algo.pop(key)


def _conflicts(s: Settings) -> Iterator[str]:
    yield from problem_of(s.env).conflicts(s)
    yield from ALGORITHMS[s.algo.name].conflicts(s)
    yield from _extras_conflicts(s)
    yield from _noise_conflicts(s)
    yield from _data_conflicts(s)
    if s.algo.kwargs and not s.algo._target_:
        yield "algo.kwargs are the keys of your own agent. Name it with algo._target_."
    if s.hparams.n_step > LONGEST_SUM and (s.data.path or ALGORITHMS[s.algo.name].sees_pictures):
        yield f"With a log or pictures, hparams.n_step may be {LONGEST_SUM:,} at most. Lower it."
    if s.replay.name == "her" and s.hparams.n_step > 1:
        yield "replay=her relabels single steps, so it cannot use hparams.n_step. Set it to 1."
    if s.replay.name == "her" and s.env.action_repeat > 1:
        yield "replay=her cannot recompute a sum of rewards, so it cannot use env.action_repeat."
    if (s.env.pixels or s.env.frames > 1) and not ALGORITHMS[s.algo.name].sees_pictures:
        yield f"env.pixels and env.frames are for pictures, which need algo={FOR_PICTURES}."
    if s.env.subprocess and s.env.num_envs > MOST_PROCESSES:
        yield f"env.subprocess=true starts at most {MOST_PROCESSES} processes. Lower env.num_envs."
    for key in NEED_EVALUATION if not s.eval.episodes else ():
        if (value := attrgetter(key)(s)) is not None and value is not False:
            yield f"{key} needs evaluation. Set eval.episodes above 0."
    if s.backend == "native" and not s.graphs:
        yield "backend=native compiles the recording that graphs=false turns off. Use backend=auto."
    if s.precision == "bf16" and s.network.actor and s.network.critic:
        yield "precision=bf16 does not apply to your own networks. Use precision=fp32."


def _extras_conflicts(s: Settings) -> Iterator[str]:
    for key in (key for key in ("critic_only", "keep_info") if getattr(s.env, key)):
        if s.data.path or s.replay.name == "her":
            yield f"env.{key} is for plain play, so it cannot go with data.path or replay=her."
    if s.env.keep_info and s.env.action_repeat > 1:
        yield "env.keep_info needs the info of every step, so it cannot go with env.action_repeat."


def _noise_conflicts(s: Settings) -> Iterator[str]:
    if s.noise is None:
        if ALGORITHMS[s.algo.name].adds_noise:
            yield f"algo={s.algo.name} explores with noise. For none, set noise.sigma=0."
        return
    if (s.noise.final_sigma is None) != (s.noise.decay_steps is None):
        yield "A noise decay needs both noise.final_sigma and noise.decay_steps. Set the other."
    if s.noise.name == "ou" and s.noise.theta * s.noise.dt >= 2:
        yield "noise=ou explodes unless noise.theta times noise.dt is below 2. Lower one."


def _data_conflicts(s: Settings) -> Iterator[str]:
    offline = ALGORITHMS[s.algo.name].offline
    if not s.data.path:
        for field in fields(s.data):
            if getattr(s.data, field.name) != field.metadata["earlier"]:
                yield f"data.{field.name} needs a log. Name one with data.path=FILE."
    elif not offline and not 0 < round(s.data.share * s.hparams.batch_size) < s.hparams.batch_size:
        yield (
            "data.share must leave each batch some rows of the log and some of the run's own. "
            f"To learn from the log alone, use algo={FOR_LOGS}."
        )
    if not s.data.past_actions and not can_hide_past_actions(s):
        yield (
            f"data.past_actions=false needs algo={FOR_LOGS}, env.history and "
            "network.normalize_obs, and cannot go with init_from. Drop it."
        )
    if s.env.exists:
        return
    if not offline:
        yield f"algo={s.algo.name} needs an environment. With env=none, use algo={FOR_LOGS}."
    if s.env.action_low is None or s.env.action_high is None:
        yield "env=none needs the actions' bounds. Set env.action_low and env.action_high."
    if s.eval.episodes:
        yield "With env=none there is nothing to evaluate on. Drop eval.episodes."
    for key in ("kwargs", "wrappers", "max_episode_steps", "subprocess"):
        if getattr(s.env, key):
            yield f"With env=none there is nothing that env.{key} could apply to. Drop it."


def continuation(
    stored: dict[str, Any],
    settings: Settings,
    may_extend: bool = False,
    free: tuple[str, ...] = (),
) -> tuple[Settings, list[str]]:
    """Decides whether a command with these settings may go on with a stored run.

    Returns the settings to go on with, and the differences that forbid it, if there are any. A key
    that is `auto` in both keeps the number that the run began with. `may_extend` allows more
    steps, and the keys in `free` may differ.
    """
    wanted = asdict(settings)
    was_auto = stored["auto"]
    if was_auto is None:  # The run was stored before config.yaml had the list.
        was_auto = settings.auto if may_extend or free else []
        if is_open(settings) and for_length(SHORTEST) <= stored["hparams"]["gamma"]:
            was_auto = [*(was_auto or ()), "hparams.gamma"]
    for name in set(was_auto or ()).intersection(settings.auto or ()):
        section, key = name.split(".")
        if wanted[section] and stored[section] and key in stored[section]:
            wanted[section][key] = stored[section][key]
    wanted["auto"] = stored["auto"]
    if may_extend and settings.steps > stored["steps"]:
        free += ("steps",)
    conflicts = differences(stored, wanted, apart_from=(*OPERATIONAL, *free))
    return (settings if conflicts else parse(Settings, wanted)), conflicts
