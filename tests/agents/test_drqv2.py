"""DrQ-v2 against a plain reference in float64, and its frames from end to end."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from agents.reference import descend, join, plain
from helpers import PIXELS, as_table, checkpoint, one_step, outcome, settings, tiny, toy, train
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch import nn

import rltrain
from rltrain.agents.base import NetworkSpec
from rltrain.policy.history import Frames
from rltrain.policy.pictures import Picture
from rltrain.replay.frames import FrameStore
from rltrain.replay.n_step import Linked, NStep
from rltrain.replay.samplers import Uniform
from rltrain.replay.transitions import Batch
from rltrain.training import build


class Reference:
    def __init__(self, agent):
        def head(trunk, *mlps):
            trunk = nn.Sequential(*copy.deepcopy([trunk.linear, trunk.norm]), nn.Tanh())
            return nn.ModuleList([trunk, *(plain(mlp, "relu", False) for mlp in mlps)])

        self.generator = agent.generator.clone_state()
        self.h = agent.hparams
        self.encoder = copy.deepcopy(agent.encoder.layers)
        self.actor = head(agent.actor.trunk, agent.actor.mlp)
        self.critics = head(agent.critics.trunk, *agent.critics.heads)
        self.target_critics = copy.deepcopy(self.critics)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), self.h.actor_lr)
        shared = [*self.encoder.parameters(), *self.critics.parameters()]
        self.critic_optimizer = torch.optim.Adam(shared, self.h.critic_lr)

    def encode(self, obs):
        padded = nn.functional.pad(obs.view(-1, 6, 12, 16), (2, 2, 2, 2), "replicate")
        tops, lefts = torch.randint(5, (2, len(obs)), generator=self.generator)
        crops = [x[:, a : a + 12, b : b + 16] for x, a, b in zip(padded, tops, lefts, strict=True)]
        return self.encoder(torch.stack(crops) / 255 - 0.5).permute(0, 2, 3, 1).flatten(1)

    def smaller(self, critics, features, sigma):
        mean = self.actor[1](self.actor[0](features)).tanh()
        noise = torch.randn(mean.shape, dtype=mean.dtype, generator=self.generator) * sigma
        action = mean + noise.clamp(-0.3, 0.3)
        action.data.clamp_(-1, 1)  # behind autograd's back
        return torch.minimum(*(q(join(critics[0](features), action)) for q in critics[1:]))

    def update(self, batch, sigma):
        features = self.encode(batch.obs)
        with torch.no_grad():
            value = self.smaller(self.target_critics, self.encode(batch.next_obs), sigma)
        target = batch.reward[:, None] + batch.discount[:, None] * value
        inputs = join(self.critics[0](features), batch.action)
        descend(
            self.critic_optimizer, sum(((q(inputs) - target) ** 2).mean() for q in self.critics[1:])
        )
        descend(self.actor_optimizer, -self.smaller(self.critics, features.detach(), sigma).mean())
        for live, slow in zip(
            self.critics.parameters(), self.target_critics.parameters(), strict=True
        ):
            slow.data = self.h.tau * live.data + (1 - self.h.tau) * slow.data


def make_agent(channels_first):
    chosen = settings(*PIXELS, "hparams.actor_lr=0.05", "hparams.critic_lr=0.01")
    picture = Picture(0, 12, 16, 2, channels_first, 0, 255, 384, False)
    spec = NetworkSpec(3 * 384, 2, chosen.algo, chosen.network, picture)
    return build.make_agent(chosen, spec, Uniform.error_loss, torch.zeros(0).double())


@pytest.mark.parametrize("channels_first", [True, False])
def test_updates_equal_the_reference(channels_first):
    agent = make_agent(channels_first)
    rng = torch.Generator().manual_seed(1)
    reference = Reference(agent)
    weight = agent.encoder.layers[0].weight.flatten(1)
    torch.testing.assert_close(weight @ weight.T, 2 * torch.eye(4).double(), atol=1e-5, rtol=0)
    for update in range(1, 7):
        obs, next_obs = torch.randint(256, (2, 5, 3, 2, 12, 16), generator=rng).double()
        action, (reward, discount) = (
            torch.rand(s, generator=rng).double() for s in ((5, 2), (2, 5))
        )
        reference.update(Batch(obs, action, reward, next_obs, discount, None), 1 / update)
        obs, next_obs = (
            (x if channels_first else x.movedim(2, 4)).flatten(1) for x in (obs, next_obs)
        )
        agent.set_noise(1 / update)
        agent.update(Batch(obs, action, reward, next_obs, discount, None), agent.phase(update))
        for name in ("encoder", "actor", "critics", "target_critics"):
            ours, theirs = (list(getattr(x, name).parameters()) for x in (agent, reference))
            torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)


@hypothesis_settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(1, 60), st.integers(0, 99)
)
def test_sampled_stacks_and_returns_are_those_of_the_episodes(frames, n_step, envs, capacity, seed):
    rng = np.random.default_rng(seed)
    history = Frames(frames - 1, 3, 1)
    picture = Picture(1, 1, 2, 1, False, 0, 255, 3, False)
    hparams = settings(f"hparams.n_step={n_step}").hparams
    store = FrameStore(capacity, picture, frames, 1, envs, hparams, torch.device("cpu"), True)
    writers = [NStep(n_step, 0.99) for _ in range(envs)]
    inputs = [None] * envs
    lengths = [0] * envs
    expected = []

    def observe():
        return np.float32([rng.random(), *rng.integers(256, size=2)])

    for t in range(120):
        i = t % envs
        before = history.start(observe()) if not lengths[i] else inputs[i]
        inputs[i] = history.advance(before, None, observe())
        lengths[i] = lengths[i] + 1
        ends = rng.choice([None, "terminated", "truncated"], p=[0.7, 0.15, 0.15])
        step = one_step(before, [t], rng.random(), inputs[i], ends, length=lengths[i])
        (single,) = Linked(0.99).write(step, None)
        store.add(single._replace(copy=np.array([i])))
        expected += writers[i].write(step, None)
        lengths[i] = 0 if ends else lengths[i]
    expected += [rows for writer in writers for rows in writer.cut(np.array([0]))]
    by_time = {row[3 * frames]: row for row in as_table(expected)}
    larger = FrameStore(capacity + 7, picture, frames, 1, envs, hparams, torch.device("cpu"), True)
    larger.load_state_dict(store.state_dict())
    assert len(store) >= min(capacity // 2, 120)
    for either in (store, larger):
        batch = either.gather(torch.arange(len(store)))
        rows = np.column_stack(list(vars(batch).values())[:5])
        np.testing.assert_allclose(rows, [by_time[t.item()] for t in batch.action], rtol=1e-5)


@pytest.mark.parametrize(
    ("kwargs", "more"),
    [
        ({"vector": True}, "env.num_envs=2 hparams.buffer_size=20 hparams.reward_scale=auto"),
        ({"shape": [1, 12, 16], "dtype": "float32", "high": 1}, "backend=native"),
        ({"shape": [12, 16]}, "env.frames=1"),
    ],
)
def test_it_resumes_exactly_and_its_policy_and_export_stack_raw_frames(kwargs, more, cli):
    given = [f"env.kwargs.{key}={value}".replace(" ", "") for key, value in kwargs.items()]
    mix = (*PIXELS, toy("Dot"), *given, *more.split())
    summary = train("whole", *mix)
    assert summary["graphs"] and not summary["warnings"]
    for stop_at in (73, None):
        train("broken", *mix, stop_at=stop_at)
    assert outcome("broken") == outcome("whole")
    policy = rltrain.load_policy("whole")
    env = gym.make("toy/Dot-v0", **kwargs)
    obs = env.reset(seed=1000)[0]
    total = 0.0
    for _ in range(5):
        action = policy(obs)
        for _ in range(2):
            obs, reward, *_ = env.step(action)
            total += reward
    assert rltrain.evaluate("whole", "episodes=1")[0]["return"] == pytest.approx(total)
    assert "algo=drqv2" in cli("export", "whole", "to=p.c").err
    if "vector" in kwargs:
        pytest.importorskip("onnxruntime")
        assert cli("export", "whole").code == 0


def test_a_rendered_plant_keeps_each_frame_once_and_its_baseline_sees_its_state(cli):
    mix = (*PIXELS, toy("Painted"), "env.pixels=32", "env.max_episode_steps=100", "steps=400")
    summary = train("run", *mix, "hparams.warmup_steps=396", "eval.baseline=controllers:perfect")
    store = checkpoint("run")["replay"]["store"]
    held = sum(x.nbytes for x in (*store["slots"].values(), store["starts"]))
    assert held < 1.05 * 400 * 32 * 32 * 3 and summary["baseline"]["return"] > -1e-9
    policy = rltrain.load_policy("run")
    frame = np.full((60, 90, 3), 99, np.uint8)
    assert policy(frame) == policy(frame[:32, :32])
    error = cli(*tiny(*mix, "steps=1e10", "hparams.buffer_size=1e10")).err
    assert (
        1
        < float(error.split("needs ")[1].split()[0].replace(",", "")) / (1e10 * 3072 / 2**30)
        < 1.2
    )


def test_what_is_no_usable_picture_gets_a_message(cli):
    for words, message in {
        f"{toy('Dot')} env.kwargs.brightness=0 algo.strides=[2]": "are blank",
        f"{toy('Dot')} env.kwargs.dtype=float32 env.kwargs.high=inf": "what is black",
        toy("Aim"): "env.pixels=84",
        f"{toy('Aim')} env.pixels=16": "render() gave None",
        f"{toy('Dot')} algo.strides=[4,4,4]": "too small",
        f"{toy('Painted')} algo=td3 env.pixels=16": "algo=drqv2",
    }.items():
        result = cli(*tiny(*PIXELS[:1], *words.split()))
        assert result.code == 2 and message in result.err, words
    (warning,) = train("other", toy("Dot"), "steps=41", "network.normalize_obs=true")["warnings"]
    assert "algo=drqv2" in warning and Path("other/policy.safetensors").exists()


def test_a_repeated_action_sums_its_rewards_and_steps_count_the_policys():
    train("run", toy("Salary"), "env.action_repeat=4", "steps=42", "env.max_episode_steps=10")
    assert checkpoint("run")["replay"]["store"]["rows"][:, 2].tolist() == [4, 4, 2] * 14
    (row,) = rltrain.evaluate("run", "episodes=1")
    assert (row["return"], row["length"]) == (10, 3)
