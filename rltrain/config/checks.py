"""Settings that are valid alone but cannot work together."""

from collections.abc import Iterator
from typing import Any

from rltrain.config.schema import parse
from rltrain.errors import BadInput
from rltrain.settings import Settings


def validate(values: dict[str, Any]) -> Settings:
    settings = parse(Settings, values)
    for conflict in _conflicts(settings):
        raise BadInput(conflict)
    return settings


def _conflicts(s: Settings) -> Iterator[str]:
    if s.algo.name == "td7":
        if s.hparams.tau != 1:
            yield "algo=td7 copies its targets and has no hparams.tau. Set algo.target_every."
        if s.network.actor or s.network.critic:
            yield "algo=td7 cannot use network.actor or network.critic. Use algo=td3."
        if s.algo.policy_checkpoints and s.env.num_envs > 1:
            yield (
                "algo=td7 judges its policy checkpoints on whole episodes, which env.num_envs "
                "above 1 would mix. Add algo.policy_checkpoints=false."
            )
    if s.replay.name == "her" and s.hparams.n_step > 1:
        yield "replay=her relabels single steps, so it cannot use hparams.n_step. Set it to 1."
    if (s.noise.final_sigma is None) != (s.noise.decay_steps is None):
        yield "A noise decay needs both noise.final_sigma and noise.decay_steps. Set the other."
    if s.noise.name == "ou" and s.noise.theta * s.noise.dt >= 2:
        yield "noise=ou explodes unless noise.theta times noise.dt is below 2. Lower one."
    if not s.eval.episodes and s.stop_at_return is not None:
        yield "stop_at_return needs evaluation. Set eval.episodes above 0."
    if not s.eval.episodes and s.eval.video:
        yield "eval.video needs evaluation. Set eval.episodes above 0."
    if s.precision == "bf16" and s.network.actor and s.network.critic:
        yield "precision=bf16 does not apply to your own networks. Use precision=fp32."
    if s.precision == "bf16" and len(s.network.hidden) < 2 and s.algo.name != "td7":
        yield (
            "precision=bf16 applies between hidden layers, and network.hidden has only one. "
            "Use precision=fp32."
        )
