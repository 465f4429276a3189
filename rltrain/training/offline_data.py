"""Brings a log into a run: its spaces, its transitions and the observation normaliser's moments.

A policy that is trained offline can learn to copy its own past actions, if the log's actions have
no noise. This module also finds such a log, and hides the past actions from the policy.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from rltrain.config.schema import Data, Env, Settings
from rltrain.logs.base import LogReader
from rltrain.logs.logged import Logged
from rltrain.policy.actions import SATURATED, Actions
from rltrain.policy.history import History
from rltrain.policy.normalizer import IGNORED_STD, MIN_STD, Normalizer, RunningMoments, winsorized
from rltrain.policy.policy import Spaces
from rltrain.replay.buffer import Store

# Statistics are computed on this many transitions at a time, which bounds their memory.
CHUNK = 2**14
# This margin is added to each standard deviation, as in TD3+BC (Fujimoto and Gu, 2021).
MARGIN = 1e-3
# A log has no noise if a linear rule's median error is below 1% of the actions' range, [-1, 1].
NO_NOISE = 0.02
HIDDEN = (
    "  data.past_actions=auto hides the past actions. The log has almost no noise, so a policy "
    "that saw them would learn to repeat them."
)
SHOWN = "  data.past_actions=auto shows the past actions, since they do not give away the next one."
COPYING = (
    "The logged actions follow from the history with almost no noise. A policy that sees them may "
    "learn to repeat its last action, and drift. In a new run, leave data.past_actions at auto and "
    "network.normalize_obs on."
)
NO_SCORE = (
    "With env=none there is no evaluation. data/action_gap in TensorBoard is the policy's distance "
    "from the logged actions on the held-out rows. A small gap shows that training works, not that "
    "the policy is good: try the policy with rltrain eval RUN env=..., or with care on the real "
    "machine."
)


def spaces_of(log: LogReader | None, settings: Env) -> Spaces:
    """Returns the spaces of a run that has no environment, from its log and its action bounds."""
    assert log
    unbounded = Box(-np.inf, np.inf, (log.action_size,))
    actions = Actions.of(unbounded, settings.action_low, settings.action_high)
    return Spaces.of(log.observations, actions, settings)


def load(
    log: LogReader,
    settings: Settings,
    spaces: Spaces,
    device: torch.device,
    say: Callable[[str], None],
) -> Logged:
    """Reads the log into memory, and tells the user what it holds."""
    has_no_score = not settings.env.exists
    logged = Logged(log, str(settings.data.path), spaces, settings, device, has_no_score)
    lines = list(logged.lines)
    repeat = settings.env.action_repeat
    if repeat > 1:
        lines.append(
            f"  Each row is taken as {repeat} of the environment's steps (env.action_repeat)."
        )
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
    moments = RunningMoments(normalizer)
    stride = math.ceil(len(store) / CHUNK)
    for start in range(stride):  # Each chunk has transitions from all through the log.
        moments.observe(store.columns().obs[start::stride].cpu().numpy())
    is_ignored = normalizer.never_varied()
    if not settings.past_actions or (settings.past_actions == "auto" and _is_noiseless(store)):
        is_ignored[history.first_action :] = True
    std = normalizer.std
    # An entry in small units gets a smaller margin, since the whole margin would swamp it.
    std += (MARGIN * 10 * std).clamp(MIN_STD, MARGIN)
    std.masked_fill_(is_ignored, IGNORED_STD)


def faults(settings: Settings, logged: Logged, history: History) -> Iterator[tuple[str, str]]:
    """Yields the kind and the message of each warning about the log."""
    is_chosen = settings.data.past_actions is True and not settings.init_from
    if is_chosen and history.length and settings.data.share == 1 and _is_noiseless(logged.store):
        yield "copying", COPYING


def _is_noiseless(store: Store) -> bool:
    """Returns whether a linear function of the policy's input predicts most logged actions."""
    logged = store.columns()
    stride = math.ceil(len(store) / CHUNK)
    obs = logged.obs[::stride].cpu().double().numpy()
    action = logged.action[::stride].cpu().double().numpy()
    # Saturated actions and outlying observations would spoil the fit of a linear controller.
    is_free = (np.abs(action) < SATURATED).all(axis=1) & (winsorized(obs) == obs).all(axis=1)
    if is_free.sum() < 3 * obs.shape[1]:  # A fit to so few transitions would prove nothing.
        return False
    obs = obs[is_free] - obs[is_free].mean(axis=0)
    action = action[is_free] - action[is_free].mean(axis=0)
    obs /= np.maximum(obs.std(axis=0), MIN_STD)
    gains = np.linalg.lstsq(obs, action)[0]
    return bool(np.median(np.abs(action - obs @ gains)) < NO_NOISE)
