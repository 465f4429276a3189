"""Agents as a researcher would write them: some that can be recorded, and some that cannot."""

import itertools
import math
import random
import time

import numpy as np
import torch
from torch.nn import functional

from rltrain.agents import SAC, TD3, TD7

CALLS, TICKS, RNG, SEEN = 0, itertools.count(), np.random.default_rng(0), []
LIMITS = (0.5, 2.0)


def huber(error):
    return functional.huber_loss(error, torch.zeros_like(error), delta=LIMITS[0] * np.pi / math.e)


class Scaled(TD3):
    weight: float = 1.5

    def critic_loss(self, batch, td_error):
        self.log("own/weight", self.weight + 0 * td_error)
        return sum(huber(self.weight * row) for row in td_error)


class Noisy(TD3):
    @torch.no_grad()
    def td_target(self, batch):
        return super().td_target(batch) + 0.1 * torch.randn_like(batch.reward)


class Penalised(TD3):
    """Its loss holds a gradient, so it needs a second derivative."""

    def critic_loss(self, batch, td_error):
        action = batch.action.clone().requires_grad_()
        (slope,) = torch.autograd.grad(
            self.critics(batch.obs, action).sum(), action, create_graph=True
        )
        return super().critic_loss(batch, td_error) + slope.square().mean()


class Calm(SAC):
    def actor_loss(self, batch):
        self.log("own/size", size := self.actor(batch.obs).square().mean())
        return super().actor_loss(batch) + size


class Halved(TD7):
    def td_target(self, batch):
        return super().td_target(batch) / 2


class Clashing(TD3):
    actor: float = 1.0


class Column(TD3):
    def td_target(self, batch):
        return super().td_target(batch)[:, None]


class Misspelt(TD3):
    def actor_los(self, batch):
        return 0


class Idle(TD3):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gain = torch.nn.Parameter(torch.ones(()))


class Learning(Idle):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.adam = torch.optim.Adam([self.gain], 0.1)

    def critic_loss(self, batch, td_error):
        self.adam.zero_grad()
        (self.gain - td_error.detach().abs().mean()).square().backward()
        self.adam.step()
        return super().critic_loss(batch, self.gain.detach() * td_error)


class Counting(TD3):
    calls = 0

    def actor_loss(self, batch):
        self.calls += 1
        return super().actor_loss(batch) * (-1 if self.calls > 30 else 1)


class Drawing(TD3):
    def td_target(self, batch):
        return super().td_target(batch) + np.random.normal()


class Branching(TD3):
    def critic_loss(self, batch, td_error):
        return td_error.abs().mean() if td_error.max() > 1e9 else td_error.square().mean()


def _count():
    global CALLS
    CALLS += 1
    return 1


def _counter():
    calls = 0

    def count(self, batch):
        nonlocal calls
        calls += 1
        return 1

    return count


def _importing(self, batch):
    import numpy

    return numpy.random.rand()


def _through_an_alias(self, batch):
    agent = self
    return agent.rng.random()


# Each gives a factor on the target.
FROZEN = {
    "global": lambda self, batch: _count(),
    "nonlocal": _counter(),
    "iterator": lambda self, batch: next(TICKS) >= 0,
    "list": lambda self, batch: SEEN.append(1) or 1,
    "default": lambda self, batch, seen=[]: seen.append(1) or 1,
    "generator": lambda self, batch: RNG.random(),
    "random": lambda self, batch: random.random(),
    "clock": lambda self, batch: time.time() > 0,
    "setattr": lambda self, batch: setattr(self, "calls", 1) or 1,
    "vars": lambda self, batch: vars(self).setdefault("calls", 1),
    "import": _importing,
    "alias": _through_an_alias,
    "tolist": lambda self, batch: batch.reward.tolist()[0],
    "float": lambda self, batch: float(batch.reward.mean()),
    "mask": lambda self, batch: batch.reward[batch.reward > 0.5].sum(),
}


class Factored(TD3):
    factor, rng = None, RNG

    def td_target(self, batch):
        return super().td_target(batch) * self.factor(batch)


class Numbered(TD3):
    def update_extras(self, batch):
        self.log("own/number", self.update_number)


class Mistyped(Numbered):
    def actor_los(self, batch):
        return 0


class Acting(Numbered):
    def act(self, obs):
        return super().act(obs)


class Forwarding(Numbered):
    def forward(self, obs):
        return obs


class Averaging(Numbered):
    def q_value(self, outputs):
        return outputs.mean(dim=-1)


class Discounting(Numbered):
    gamma = 0.5


class Keyed(Numbered):
    beta: float = 0.5


def _half(agent):
    return agent.half_of(1)


class Helped(TD3):
    """Its helpers are called, though not plainly."""

    title = "A variant"

    def td_target(self, batch):
        return super().td_target(batch) * self.factor * _half(self)

    @property
    def factor(self):
        return sum(self.one() for _ in range(2))

    @staticmethod
    def one():
        return 1

    def half_of(self, x):
        return x / 2


class Restarting(TD3):
    """It has a schedule for its loss and one for its rates, and resets its critics."""

    period: int = 30

    def build_extras(self):
        self.weight = torch.ones(())

    def before_update(self, number, progress):
        self.weight.fill_(1 + progress)
        self.lr_share.fill_(0.5 if number > 40 else 1.0)
        self.log("own/weight", self.weight)
        if number % self.period == 0:
            self.reinitialize(self.critics)

    def critic_loss(self, batch, td_error):
        return super().critic_loss(batch, self.weight * td_error)


class Assigning(TD3):
    weight = 1.0

    def before_update(self, number, progress):
        self.weight = progress

    def critic_loss(self, batch, td_error):
        return self.weight * super().critic_loss(batch, td_error)


class Foreseeing(TD3):
    def update_extras(self, batch):
        self.log("own/one_step", (batch.successor - batch.obs).max())
        self.log("own/n_steps", (batch.next_obs - batch.obs).max())
