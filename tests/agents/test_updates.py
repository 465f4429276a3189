"""The agents against the plain reference, in float64."""

import pytest
import torch
from agents import reference
from helpers import settings

from rltrain.agents.base import NetworkSpec
from rltrain.agents.xqc import with_norms_folded
from rltrain.replay.samplers import LAP, Uniform
from rltrain.replay.transitions import Batch
from rltrain.training import build

BRISK = ("hparams.actor_lr=0.02", "hparams.critic_lr=0.01")
VARIANTS = [
    ("algo=td3",),
    ("algo=ddpg",),
    (
        "algo.policy_delay=3",
        "algo.critics=3",
        "algo.target_noise=0.9",
        "algo.target_noise_clip=1.1",
    ),
    ("network.layer_norm=true", "network.activation=silu", "network.hidden=[7,9,5]", "replay=lap"),
    ("hparams.actor_weight_decay=0.1", "hparams.critic_weight_decay=0.3", "hparams.tau=0.4"),
    ("hparams.smoothness=0.7", "hparams.cloning=2"),
    ("hparams.tanh_penalty=0.7", "hparams.smoothness=0.3", "hparams.min_q=after_termination"),
    ("algo=sac", "hparams.min_q=after_termination"),
    ("algo=td3_bc", "data.path=log.csv", "algo.alpha=1.5"),
    ("algo=sac",),
    ("algo=sac", "algo.policy_delay=3"),
    ("algo=sac", "algo.initial_alpha=0.2", "algo.target_entropy=2", "replay=lap"),
    ("algo=td7", "algo.target_every=3", "algo.embedding=6"),
    ("algo=td7", "algo.target_every=3", "algo.embedding=6", "hparams.smoothness=0.7"),
]


def fields_of(batch):
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount, batch.successor


def discounts(chance, update):
    """Only the fifth to the eighth batch have terminations."""
    return 0.9 * ((chance > -0.5) | (update not in range(5, 9))).double()


def same(ours, theirs):
    ours, theirs = (torch.cat([t.flatten() for t in tensors]) for tensors in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)


def in_order(network):
    """An MLP lists its linear layers, then its norms; nn.Sequential alternates them."""
    kinds = (torch.nn.Linear, torch.nn.LayerNorm)
    return [p for k in kinds for m in network.modules() if isinstance(m, k) for p in m.parameters()]


@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_updates_equal_the_reference(variant):
    chosen = settings(*BRISK, *variant)
    rng = torch.Generator().manual_seed(1)
    loss = (LAP if chosen.replay.name == "lap" else Uniform).error_loss
    spec = NetworkSpec(4, 3, chosen.algo, chosen.network)
    agent = build.make_agent(chosen, spec, loss, like=torch.zeros(0, dtype=torch.float64))
    plain = getattr(reference, type(agent).__name__)(agent, chosen)
    names = ["actor", "critics", "target_actor", "target_critics", "encoder"]
    names = [name for name in names if hasattr(agent, name)]

    for update in range(1, 14):
        shapes = [(5, 4), (5, 3), (5,), (5, 4), (5,)]
        *fields, chance = (torch.randn(s, dtype=torch.float64, generator=rng) for s in shapes)
        batch = Batch(*fields, discount=discounts(chance, update), successor=fields[0] + 0.3)
        agent.note_terminations(batch)
        metrics, _ = agent.update(batch, agent.phase(update))
        same([metrics["loss/critic"]], [plain.update(*fields_of(batch)).detach()])
        for name in names:
            same(in_order(getattr(agent, name)), in_order(getattr(plain, name)))
        grads = dict(zip(plain.critics.parameters(), plain.critic_grads, strict=True))
        same([p.grad for p in in_order(agent.critics)], [grads[p] for p in in_order(plain.critics)])
        if update >= getattr(chosen.algo, "policy_delay", 1):
            same([p.grad for p in in_order(agent.actor)], [p.grad for p in in_order(plain.actor)])


def test_xqc_equals_the_reference_and_its_folded_actor_acts_alike():
    chosen = settings(*BRISK, "algo=xqc")
    rng = torch.Generator().manual_seed(1)
    spec = NetworkSpec(4, 3, chosen.algo, chosen.network)
    like = torch.zeros(0).double()
    agent = build.make_agent(chosen, spec, Uniform.error_loss, like)
    plain = reference.XQC(agent, chosen)
    for update in range(1, 11):
        shapes = [(6, 4), (6, 3), (6,), (6, 4), (6,)]
        *fields, chance = (3 * torch.randn(s, dtype=torch.float64, generator=rng) for s in shapes)
        batch = Batch(*fields, discount=discounts(chance, update), successor=fields[0])
        agent.note_terminations(batch)
        metrics, _ = agent.update(batch, agent.phase(update))
        torch.testing.assert_close(metrics["loss/critic"], plain.update(*fields_of(batch)).detach())
    expected = plain.actor.eval()(batch.obs)[:, :3].tanh()
    torch.testing.assert_close(agent.actor(batch.obs), expected, rtol=1e-5, atol=1e-5)
    folded = with_norms_folded(agent.actor).double()
    torch.testing.assert_close(folded(batch.obs), expected, rtol=1e-5, atol=1e-5)
