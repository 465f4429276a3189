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


class Recurrent(nn.Module):
    """An actor or a critic with a memory, behind a last layer that starts at zero."""

    def __init__(self, obs_size, action_size, keeps):
        super().__init__()
        self.keeps = keeps
        self.gru = nn.GRU(obs_size, 4)
        self.last = nn.Linear(4, action_size)
        nn.init.zeros_(self.last.weight)
        self.state = None

    def forward(self, obs, action=None):
        if self.keeps == "rows":  # The GRU takes the batch for a sequence.
            return self.last(self.gru(obs)[0]).tanh()
        is_kept = self.keeps == "always" or (self.keeps == "acting" and len(obs) == 1)
        features, state = self.gru(obs[None], self.state if is_kept else None)
        self.state = state.detach() if is_kept else None
        return self.last(features[0]).tanh()
