"""Brings a log into a run: its sizes, what is said of it, and what follows from it."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from rltrain.config.schema import Data, Env, Settings
from rltrain.logs.base import Log
from rltrain.logs.logged import Logged
from rltrain.policy.actions import SATURATED, Actions
from rltrain.policy.history import History
from rltrain.policy.normalizer import IGNORED_STD, MIN_STD, Normalizer, RunningMoments, tamed
from rltrain.policy.policy import Spaces
from rltrain.replay.store import Store

CHUNK = 2**14  # rows
MARGIN = 1e-3  # added to each standard deviation, as Fujimoto and Gu (2021) do
NO_NOISE = 0.02  # of actions that are scaled to [-1, 1]
HIDDEN = (
    "  data.past_actions=auto hides the past actions. The log has almost no noise, so a policy "
    "that saw them would learn to repeat them."
)
SHOWN = "  data.past_actions=auto shows the past actions, since they do not give away the next one."
NO_SCORE = (
    "With env=none there is no score. data/action_gap in TensorBoard is the policy's distance from "
    "the logged actions on the rows held out. It shows that training works, not that the policy is "
    "good: try it with rltrain eval RUN env=..., or on the plant with care."
)


def spaces_of(log: Log | None, settings: Env) -> Spaces:
    """Where there is no environment to ask."""
    assert log
    unbounded = Box(-np.inf, np.inf, (log.action_size,))
    actions = Actions.of(unbounded, settings.action_low, settings.action_high)
    return Spaces.of(log.observations, actions, settings)


def load(
    log: Log, settings: Settings, spaces: Spaces, device: torch.device, say: Callable[[str], None]
) -> Logged:
    has_no_score = not settings.env.exists
    logged = Logged(log, str(settings.data.path), spaces, settings.hparams, device, has_no_score)
    lines = list(logged.lines)
    if (repeat := settings.env.action_repeat) > 1:
        lines.append(f"  Each row is taken as {repeat} of the plant's steps (env.action_repeat).")
    if settings.data.past_actions == "auto":
        lines.append(HIDDEN if _is_noiseless(logged.store) else SHOWN)
    if has_no_score:
        lines.append(NO_SCORE)
    say("\n".join(lines))
    return logged


def standardize(normalizer: nn.Module, store: Store, history: History, settings: Data) -> None:
    """Sets a normaliser, once and for all, to the log's moments."""
    if not isinstance(normalizer, Normalizer):
        return
    moments, stride = RunningMoments(normalizer), -(-len(store) // CHUNK)
    for start in range(stride):  # each chunk has rows from all through the log
        moments.observe(store.columns().obs[start::stride].cpu().numpy())
    std, is_ignored = normalizer.std, normalizer.never_varied()
    if not settings.past_actions or (settings.past_actions == "auto" and _is_noiseless(store)):
        is_ignored[history.first_action :] = True
    std += (MARGIN * 10 * std).clamp(MIN_STD, MARGIN)  # less for small units, which it would drown
    std.masked_fill_(is_ignored, IGNORED_STD)


def faults(settings: Settings, logged: Logged, history: History) -> Iterator[tuple[str, str]]:
    """A kind of warning, and its message."""
    is_chosen = settings.data.past_actions is True and not settings.init_from
    if is_chosen and history.length and settings.data.share == 1 and _is_noiseless(logged.store):
        yield "copying", (
            "The logged actions follow from the history with almost no noise. A policy that sees "
            "them may learn to repeat its last action, and drift. In a new run, leave "
            "data.past_actions at auto and network.normalize_obs on."
        )  # fmt: skip


def _is_noiseless(store: Store) -> bool:
    """Whether a linear rule from the policy's input typically hits the logged action."""
    rows, stride = store.columns(), -(-len(store) // CHUNK)
    obs, action = (column[::stride].cpu().double().numpy() for column in (rows.obs, rows.action))
    is_free = (np.abs(action) < SATURATED).all(axis=1) & (tamed(obs) == obs).all(axis=1)
    if is_free.sum() < 3 * obs.shape[1]:  # too few to tell
        return False
    obs, action = (x[is_free] - x[is_free].mean(axis=0) for x in (obs, action))
    obs /= np.maximum(obs.std(axis=0), MIN_STD)
    return bool(np.median(np.abs(action - obs @ np.linalg.lstsq(obs, action)[0])) < NO_NOISE)
