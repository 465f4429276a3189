"""The algorithms stated a second time, plainly: nn.Linear, torch.optim.Adam and autograd."""

import copy

import torch
from torch import nn

ACTIVATIONS = {"relu": nn.ReLU, "elu": nn.ELU, "tanh": nn.Tanh, "silu": nn.SiLU}


def plain(mlp, activation, layer_norm):
    """An nn.Sequential that starts from the weights of one of rltrain's MLPs."""
    layers = []
    for linear in mlp.linears:
        if layers:
            layers += [nn.LayerNorm(linear.in_features)] * layer_norm + [ACTIVATIONS[activation]()]
        layers.append(nn.Linear(linear.in_features, linear.out_features).double())
        layers[-1].load_state_dict(linear.state_dict())
    return nn.Sequential(*layers).double()


def join(*tensors):
    return torch.cat(tensors, dim=1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Pessimism:
    has_terminated = False

    def takes_mean(self, discount):
        self.has_terminated |= bool((discount == 0).any())
        return self.h.min_q == "after_termination" and not self.has_terminated

    def combined(self, values, discount):
        values = join(*values)
        return (values.mean(1) if self.takes_mean(discount) else values.min(1)[0])[:, None]


class Reference(Pessimism):
    def __init__(self, agent, settings):
        self.algo = settings.algo
        self.h = settings.hparams
        self.lap = settings.replay.name == "lap"
        self.generator = agent.generator.clone_state()
        self.build(agent, settings.network)
        self.target_actor, self.target_critics = copy.deepcopy((self.actor, self.critics))
        self.actor_optimizer = torch.optim.Adam(
            self.actor.parameters(), self.h.actor_lr, weight_decay=self.h.actor_weight_decay
        )
        self.critic_optimizer = torch.optim.Adam(
            self.critics.parameters(), self.h.critic_lr, weight_decay=self.h.critic_weight_decay
        )
        self.updates = 0

    def smooth(self, action):
        noise = torch.randn(action.shape, dtype=action.dtype, generator=self.generator)
        limit = self.algo.target_noise_clip
        return (action + (noise * self.algo.target_noise).clamp(-limit, limit)).clamp(-1, 1)

    def train_critics(self, values, target):
        loss = 0
        for value in values:
            error = (value - target).abs()
            loss += (torch.where(error < 1, error**2 / 2, error) if self.lap else error**2).mean()
        descend(self.critic_optimizer, loss)
        self.critic_grads = [p.grad.clone() for p in self.critics.parameters()]
        self.updates += 1
        return loss


class TD3(Reference):
    def build(self, agent, network):
        shape = (network.activation, network.layer_norm)
        self.actor = nn.Sequential(plain(agent.actor.mlp, *shape), nn.Tanh())
        self.critics = nn.ModuleList(plain(critic.mlp, *shape) for critic in agent.critics)

    def actor_loss(self, obs, action):
        return -self.critics[0](join(obs, self.actor(obs))).mean()

    def update(self, obs, action, reward, next_obs, discount, successor):
        with torch.no_grad():
            after = join(next_obs, self.smooth(self.target_actor(next_obs)))
            value = self.combined([critic(after) for critic in self.target_critics], discount)
        target = reward[:, None] + discount[:, None] * value
        loss = self.train_critics([critic(join(obs, action)) for critic in self.critics], target)
        if self.updates % self.algo.policy_delay == 0:
            roughness = nn.functional.mse_loss(self.actor(obs), self.actor(successor))
            size = self.critics[0](join(obs, action)).abs().mean().item()
            gap = self.h.cloning * size * nn.functional.mse_loss(self.actor(obs), action)
            saturation = self.h.tanh_penalty * self.actor[0](obs).square().mean()
            descend(
                self.actor_optimizer,
                self.h.smoothness * roughness + gap + saturation + self.actor_loss(obs, action),
            )
            live = [*self.actor.parameters(), *self.critics.parameters()]
            slow = [*self.target_actor.parameters(), *self.target_critics.parameters()]
            for source, copy_ in zip(live, slow, strict=True):
                copy_.data = self.h.tau * source.data + (1 - self.h.tau) * copy_.data
        return loss


class TD3BC(TD3):
    def actor_loss(self, obs, action):
        q = self.critics[0](join(obs, self.actor(obs)))
        weight = self.algo.alpha / q.abs().mean().item()
        return -weight * q.mean() + nn.functional.mse_loss(self.actor(obs), action)


class SAC(Reference):
    def build(self, agent, network):
        shape = (network.activation, network.layer_norm)
        self.actor = plain(agent.actor.mlp, *shape)
        self.critics = nn.ModuleList(plain(critic.mlp, *shape) for critic in agent.critics)
        self.log_alpha = torch.tensor(self.algo.initial_alpha, dtype=torch.float64).log()
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha.requires_grad_()], self.h.actor_lr)

    def sample(self, obs):
        mean, log_std = self.actor(obs).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
        x = mean + normal.scale * torch.randn(
            mean.shape, dtype=mean.dtype, generator=self.generator
        )
        log_prob = normal.log_prob(x) - torch.log(1 - x.tanh() ** 2 + 1e-6)
        return x.tanh(), log_prob.sum(1, keepdim=True)

    def update(self, obs, action, reward, next_obs, discount, successor):
        alpha = self.log_alpha.exp().item()
        with torch.no_grad():
            after, log_prob = self.sample(next_obs)
            value = self.combined([q(join(next_obs, after)) for q in self.target_critics], discount)
        target = reward[:, None] + discount[:, None] * (value - alpha * log_prob)
        loss = self.train_critics([critic(join(obs, action)) for critic in self.critics], target)
        if self.updates % self.algo.policy_delay == 0:
            chosen, log_prob = self.sample(obs)
            value = self.combined([critic(join(obs, chosen)) for critic in self.critics], discount)
            descend(self.actor_optimizer, (alpha * log_prob - value).mean())
            wanted = self.algo.target_entropy or -action.shape[1]
            descend(self.alpha_optimizer, -(self.log_alpha * (log_prob.detach() + wanted)).mean())
        for live, slow in zip(
            self.critics.parameters(), self.target_critics.parameters(), strict=True
        ):
            slow.data = self.h.tau * live.data + (1 - self.h.tau) * slow.data
        return loss


class XQC(Pessimism):
    """torch's own batch norm, and the projection as the loop in Bellemare et al. (2017)."""

    def __init__(self, agent, settings):
        self.algo = settings.algo
        self.h = settings.hparams
        self.generator = agent.generator.clone_state()
        self.actor = self.plain(agent.actor.mlp)
        self.critics = nn.ModuleList(self.plain(critic) for critic in agent.critics)
        self.target_critics = copy.deepcopy(self.critics)
        self.updates = 0
        self.atoms = torch.linspace(-5, 5, self.algo.atoms).double()
        self.log_alpha = torch.tensor(self.algo.initial_alpha, dtype=torch.float64).log()
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), self.h.actor_lr)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), self.h.critic_lr)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha.requires_grad_()], self.h.actor_lr)

    @staticmethod
    def plain(mlp):
        layers = []
        for linear in mlp.linears:
            layers.append(nn.BatchNorm1d(linear.in_features, 1e-3, 0.01))
            layers += [nn.ReLU()] * (len(layers) > 1)
            layers.append(nn.Linear(*linear.weight.shape[::-1], linear.bias is not None).double())
            layers[-1].load_state_dict(linear.state_dict())
        layers[0].bias.requires_grad_(False)
        return nn.Sequential(*layers).double()

    sample = SAC.sample

    def projected(self, probs, values):
        target = torch.zeros_like(probs)
        spacing = self.atoms[1] - self.atoms[0]
        for prob, value in zip(probs, values.clamp(-5, 5), strict=True):
            place = (value + 5) / 10 * (len(probs) - 1)
            below = min(int(place), len(probs) - 2)
            target[below] += prob * (self.atoms[below + 1] - value) / spacing
            target[below + 1] += prob * (value - self.atoms[below]) / spacing
        return target

    def update(self, obs, action, reward, next_obs, discount, successor):
        alpha = self.log_alpha.exp().item()
        rows = len(obs)
        targets = []
        with torch.no_grad():
            self.actor.eval()
            after, log_prob = self.sample(next_obs)
            both = torch.cat([join(obs, action), join(next_obs, after)])
            probs = [critic(both)[rows:].softmax(1) for critic in self.target_critics.train()]
            for i in range(rows):
                lower = min((p[i] for p in probs), key=lambda p: p @ self.atoms)
                if self.takes_mean(discount):
                    lower = (probs[0][i] + probs[1][i]) / 2
                values = reward[i] + discount[i] * (self.atoms - alpha * log_prob[i])
                targets.append(self.projected(lower, values))
        logits = [critic(both)[:rows] for critic in self.critics.train()]
        loss = sum(nn.functional.cross_entropy(x, torch.stack(targets)) for x in logits)
        descend(self.critic_optimizer, loss)
        self.to_unit_length(self.critics)
        self.updates += 1
        if self.updates % self.algo.policy_delay == 0:
            self.actor.train()
            chosen, log_prob = self.sample(obs)
            values = [q(join(obs, chosen)).softmax(1) @ self.atoms for q in self.critics.eval()]
            value = self.combined([q[:, None] for q in values], discount)
            descend(self.actor_optimizer, (alpha * log_prob - value).mean())
            self.to_unit_length(self.actor[:-1])
            wanted = -action.shape[1] / 2
            descend(self.alpha_optimizer, -(self.log_alpha * (log_prob.detach() + wanted)).mean())
        for live, slow in zip(
            self.critics.parameters(), self.target_critics.parameters(), strict=True
        ):
            slow.data = self.h.tau * live.data + (1 - self.h.tau) * slow.data
        return loss

    @staticmethod
    def to_unit_length(network):
        for linear in (m for m in network.modules() if isinstance(m, nn.Linear)):
            linear.weight.data = nn.functional.normalize(linear.weight.data, dim=1)


def norm(x):
    return x / x.abs().mean(1, keepdim=True).clamp(min=1e-8)


class TD7(Reference):
    def build(self, agent, network):
        def pair(first, second, activation):
            return nn.ModuleList(plain(mlp, activation, False) for mlp in (first, second))

        self.encoder = pair(agent.encoder.zs.mlp, agent.encoder.mlp, "elu")
        self.actor = pair(agent.actor.linear, agent.actor.mlp, "relu")
        self.critics = nn.ModuleList(pair(c.linear, c.mlp, "elu") for c in agent.critics)
        self.fixed = copy.deepcopy(self.encoder)
        self.fixed_target = copy.deepcopy(self.encoder)
        self.encoder_optimizer = torch.optim.Adam(self.encoder.parameters(), self.algo.encoder_lr)
        self.seen = []
        self.range = (0, 0)

    @staticmethod
    def act(actor, encoder, obs):
        return actor[1](join(norm(actor[0](obs)), norm(encoder[0](obs)))).tanh()

    @staticmethod
    def values(critics, encoder, obs, action):
        zs = norm(encoder[0](obs))
        zsa = encoder[1](join(zs, action))
        return [rest(join(norm(first(join(obs, action))), zsa, zs)) for first, rest in critics]

    def update(self, obs, action, reward, next_obs, discount, successor):
        predicted = self.encoder[1](join(norm(self.encoder[0](obs)), action))
        actual = norm(self.encoder[0](next_obs)).detach()
        descend(self.encoder_optimizer, nn.functional.mse_loss(predicted, actual))
        with torch.no_grad():
            after = self.smooth(self.act(self.target_actor, self.fixed_target, next_obs))
            value = torch.minimum(
                *self.values(self.target_critics, self.fixed_target, next_obs, after)
            )
        target = reward[:, None] + discount[:, None] * value.clamp(*self.range)
        self.seen += target.flatten().tolist()
        loss = self.train_critics(self.values(self.critics, self.fixed, obs, action), target)
        if self.updates % self.algo.policy_delay == 0:
            chosen = self.act(self.actor, self.fixed, obs)
            values = self.values(self.critics, self.fixed, obs, chosen)
            roughness = nn.functional.mse_loss(chosen, self.act(self.actor, self.fixed, successor))
            descend(self.actor_optimizer, self.h.smoothness * roughness - join(*values).mean())
        if self.updates % self.algo.target_every == 0:
            self.target_actor, self.target_critics = copy.deepcopy((self.actor, self.critics))
            self.fixed_target = self.fixed
            self.fixed = copy.deepcopy(self.encoder)
            self.range = (min(self.seen), max(self.seen))
        return loss
