"""Networks as a user would write them."""

import torch
from torch import nn


class Actor(nn.Sequential):
    def __init__(self, obs_size, action_size, width=16):
        layers = [nn.Linear(obs_size, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)]
        super().__init__(*layers, nn.Linear(width, action_size), nn.Tanh())


class Critic(nn.Module):
    def __init__(self, obs_size, action_size):
        super().__init__()
        self.first, self.last = nn.Linear(obs_size + action_size, 16), nn.Linear(16, 1)

    def forward(self, obs, action):
        return self.last(self.first(torch.cat([obs, action], dim=1)).sin())


class NosyCritic(Critic):
    """Reads a tensor on the host, which no graph can record."""

    def forward(self, obs, action):
        return super().forward(obs, action) + 0 * obs.sum().item()


class Unsquashed(nn.Linear):
    pass


class Dropping(Actor):
    """Without batch norm, before which some gradients are mere rounding that no backend repeats."""

    def __init__(self, obs_size, action_size):
        super().__init__(obs_size, action_size)
        del self[1]


class Gaussian(nn.Sequential):
    """With a bias before batch norm, whose gradient is nothing but rounding."""

    def __init__(self, obs_size, action_size):
        layers = nn.Linear(obs_size, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2 * action_size)
        super().__init__(*layers)
