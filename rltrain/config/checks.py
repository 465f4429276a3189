"""Decides whether settings can work together, and whether they can go on with a stored run."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from operator import attrgetter
from typing import Any

from rltrain.config import auto
from rltrain.config.algorithms import ALGORITHMS, FOR_LOGS, FOR_MODELS, FOR_PICTURES
from rltrain.config.parse import by_name, keys
from rltrain.config.problems import problem_of
from rltrain.config.schema import Algo, AnyAlgo, Settings
from rltrain.config.stored import OPERATIONAL, differences, dotted
from rltrain.config.unused import fill_in_unused
from rltrain.support.errors import BadInput

MOST_PROCESSES = 512  # More environment processes than this are taken for a typing error.
# With a log or pictures, each step of an n-step return costs a pass over the log or the batch.
LONGEST_N_STEP = 1_000
NEED_EVALUATION = ("stop_at_return", "eval.video", "eval.baseline", "checkpoint.keep_policies")


def validate(values: dict[str, Any], is_stored: bool = False) -> Settings:
    """Turns plain values into settings, and raises `BadInput` if they cannot work together.

    The settings of a stored run get no further defaults, and skip the checks for a new run.
    """
    values = copy.deepcopy(values)
    fill_in_unused(values)
    _gather_own_keys(values.get("algo"))
    name = str(dotted(values).get("algo.name"))
    if name in ALGORITHMS and not ALGORITHMS[name].adds_noise and values.get("noise") is not None:
        raise BadInput(f"algo={name} adds no noise, so the noise keys have no effect. Drop them.")
    if name == FOR_MODELS and values["algo"].get("_target_"):
        raise BadInput(
            f"algo={name} cannot run your own agent. Add the algo= that your agent builds on."
        )
    # A sweep's worker gets values that were validated before, and so have their list already.
    if not is_stored and values.get("auto") is None:
        values["auto"] = auto.automatic_keys(values)
    settings = auto.derive(values)
    conflict = next(_conflicts(settings), None)
    if conflict:
        raise BadInput(conflict)
    if is_stored:
        return settings
    _check_new_run(settings)
    return auto.with_baseline(auto.with_camera(settings))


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
    was_auto = stored["auto"]
    if was_auto is None:
        was_auto = _presumed_auto(stored, settings, others_may_differ=may_extend or bool(free))
    numbers = dotted(stored)
    wanted = settings
    for key in settings.auto or ():
        if key in was_auto and key in numbers:
            wanted = auto.with_value(wanted, key, numbers[key])
    if may_extend and settings.steps > stored["steps"]:
        free += ("steps",)
    conflicts = differences(stored, asdict(wanted), apart_from=(*OPERATIONAL, *free))
    if conflicts:
        return settings, conflicts
    if stored["auto"] is not None:
        wanted = replace(wanted, auto=stored["auto"])
    return wanted, []


def _presumed_auto(
    stored: dict[str, Any], settings: Settings, others_may_differ: bool
) -> list[str]:
    """Returns the keys that count as `auto` in a run from before config.yaml listed them."""
    if others_may_differ:  # Then the same rules may give other numbers, which proves nothing.
        return settings.auto or []
    # The numbers can be compared, except for a gamma that is not known until the run starts.
    lowest = auto.for_length(auto.SHORTEST)
    highest = auto.for_length(auto.LONGEST)
    if auto.is_open(settings) and lowest <= stored["hparams"]["gamma"] <= highest:
        return ["hparams.gamma"]
    return []


def _gather_own_keys(algo: Any) -> None:
    """Moves the keys that only the user's agent class has from `algo` into `algo.kwargs`."""
    if not (
        isinstance(algo, dict) and algo.get("_target_") and isinstance(algo.get("kwargs"), dict)
    ):
        return
    schema = by_name(Algo).get(str(algo.get("name")), AnyAlgo)
    known = {"name", *dict(keys(schema))}
    for key in list(algo):
        if key not in known and algo[key] is not None:
            algo["kwargs"][key] = algo.pop(key)


def _check_new_run(settings: Settings) -> None:
    """Refuses a run that could learn nothing. A stored policy may still be evaluated so."""
    if settings.steps <= settings.hparams.warmup_steps:
        raise BadInput(
            f"All {settings.steps:,} steps would be warm-up, so nothing would be learnt. Raise "
            f"steps, or lower hparams.warmup_steps from {settings.hparams.warmup_steps:,}."
        )
    problem = problem_of(settings.env)
    if ALGORITHMS[settings.algo.name].unrolls and not problem.has_gradients:
        raise BadInput(
            f"algo={settings.algo.name} needs a task file whose plant is equations, a linear "
            "system or a fitted model. Use algo=td3, or make a model from a log with rltrain fit."
        )
    problem.refuse_unsuited(settings)


def _conflicts(settings: Settings) -> Iterator[str]:
    """Yields a message for each combination of settings that cannot work."""
    yield from problem_of(settings.env).conflicts(settings)
    yield from ALGORITHMS[settings.algo.name].conflicts(settings)
    yield from _env_conflicts(settings)
    yield from _noise_conflicts(settings)
    yield from _data_conflicts(settings)
    if not settings.env.exists:
        yield from _conflicts_without_env(settings)
    yield from _learner_conflicts(settings)
    if not settings.eval.episodes:
        for key in NEED_EVALUATION:
            value = attrgetter(key)(settings)
            if value is not None and value is not False:  # stop_at_return may be 0.
                yield f"{key} needs evaluation. Set eval.episodes above 0."


def _env_conflicts(settings: Settings) -> Iterator[str]:
    env = settings.env
    relabels = settings.replay.name == "her"
    for key in ("critic_only", "keep_info"):
        if getattr(env, key) and (settings.data.path or relabels):
            yield (
                f"env.{key} needs transitions that come straight from the environment, so it "
                "cannot go with data.path or replay=her. Drop one of them."
            )
    if env.keep_info and env.action_repeat > 1:
        yield (
            "env.keep_info needs the info of every step, so it cannot go with env.action_repeat. "
            "Drop one of them."
        )
    if relabels and env.action_repeat > 1:
        yield (
            "replay=her cannot recompute a sum of rewards, so it cannot use env.action_repeat. "
            "Drop one of them."
        )
    if (env.pixels or env.frames > 1) and not ALGORITHMS[settings.algo.name].sees_pictures:
        yield (
            f"env.pixels and env.frames are for image observations, which need algo={FOR_PICTURES}."
        )
    if env.subprocess and env.num_envs > MOST_PROCESSES:
        yield f"env.subprocess=true starts at most {MOST_PROCESSES} processes. Lower env.num_envs."


def _noise_conflicts(settings: Settings) -> Iterator[str]:
    noise = settings.noise
    if noise is None:
        if ALGORITHMS[settings.algo.name].adds_noise:
            yield (
                f"algo={settings.algo.name} explores with action noise. To turn the noise off, set "
                "noise.sigma=0."
            )
        return
    if (noise.final_sigma is None) != (noise.decay_steps is None):
        yield "A noise decay needs both noise.final_sigma and noise.decay_steps. Set the other."
    if noise.name == "ou" and noise.theta * noise.dt >= 2:
        yield "noise=ou explodes unless noise.theta times noise.dt is below 2. Lower one of them."


def _data_conflicts(settings: Settings) -> Iterator[str]:
    data = settings.data
    batch_size = settings.hparams.batch_size
    is_mixed = 0 < round(data.share * batch_size) < batch_size
    if not data.path:
        for field in fields(data):
            if getattr(data, field.name) != field.metadata["earlier"]:
                yield f"data.{field.name} needs a log. Name one with data.path=FILE."
    elif not (is_mixed or ALGORITHMS[settings.algo.name].offline):
        yield (
            "data.share must leave each batch some transitions from the log and some from the "
            f"replay buffer. To learn from the log alone, use algo={FOR_LOGS}."
        )
    if not data.past_actions and not auto.can_hide_past_actions(settings):
        yield (
            f"data.past_actions=false needs algo={FOR_LOGS}, env.history and "
            "network.normalize_obs, and cannot go with init_from. Drop it."
        )


def _conflicts_without_env(settings: Settings) -> Iterator[str]:
    if not ALGORITHMS[settings.algo.name].offline:
        yield f"algo={settings.algo.name} needs an environment. With env=none, use algo={FOR_LOGS}."
    if settings.env.action_low is None or settings.env.action_high is None:
        yield "env=none needs the actions' bounds. Set env.action_low and env.action_high."
    if settings.eval.episodes:
        yield "With env=none there is nothing to evaluate on. Drop eval.episodes."
    for key in ("kwargs", "wrappers", "max_episode_steps", "subprocess"):
        if getattr(settings.env, key):
            yield f"With env=none there is nothing that env.{key} could apply to. Drop it."


def _learner_conflicts(settings: Settings) -> Iterator[str]:
    n_step = settings.hparams.n_step
    sees_pictures = ALGORITHMS[settings.algo.name].sees_pictures
    if settings.algo.kwargs and not settings.algo._target_:
        yield "algo.kwargs are the keys of your own agent. Name it with algo._target_."
    if n_step > LONGEST_N_STEP and (settings.data.path or sees_pictures):
        yield f"hparams.n_step may be {LONGEST_N_STEP:,} at most with a log or images. Lower it."
    if n_step > 1 and settings.replay.name == "her":
        yield (
            "replay=her relabels single transitions, so it cannot use hparams.n_step. Set it to 1."
        )
    if settings.hparams.recency and not auto.takes_recency(settings):
        yield (
            "hparams.recency needs a replay buffer that the run fills itself, without LAP or "
            "images. Set it to 0."
        )
    if settings.hparams.tanh_penalty and not auto.takes_tanh_penalty(settings):
        yield "hparams.tanh_penalty is for the built-in actor of algo=td3 or ddpg. Set it to 0."
    if settings.hparams.min_q != "always" and not auto.has_several_critics(settings):
        yield "hparams.min_q chooses between several critics. Set it to always."
    if settings.backend == "native" and not settings.graphs:
        yield (
            "backend=native needs the compiled graph, which graphs=false turns off. Use "
            "backend=auto."
        )
    if settings.precision == "bf16" and settings.network.actor and settings.network.critic:
        yield "precision=bf16 does not apply to your own networks. Use precision=fp32."
