"""Every agent's CUDA path with real numbers, and the choice of a device, on a pretend GPU."""

import numpy as np
import pytest
import torch
from helpers import PIXELS, SEEN, SHAPED, filled_learner, outcome, settings, tiny, toy, train
from pretend_cuda import machine, on_a_pretend_gpu

import rltrain
from rltrain.envs.open import open_for_training
from rltrain.training import device

SHORT = ("steps=46", "hparams.warmup_steps=42", "eval.episodes=1", "network.hidden=[8]")
WIDE = "network.hidden=[256]"
AGENTS = [
    ("algo=td3", "replay=lap", *SHAPED),
    ("algo=td3_bc", "data.path=log.csv"),
    ("algo=td7", "algo.embedding=8", "algo.target_every=2"),
    ("algo=sac",),
    ("algo=xqc", "algo.policy_delay=1"),
    (*PIXELS, toy("Dot")),
    ("algo=ddpg", "algo._target_=own_agents.Restarting", "algo.period=2"),
]


@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent[0])
@on_a_pretend_gpu
def test_an_agents_graphs_give_the_eager_result(agent):
    chosen = ("device=cuda", "network.hidden=[8]", *agent)
    recorded = filled_learner(*chosen)
    eager = filled_learner(*chosen, "graphs=false")
    for _ in range(3):
        recorded.update()
        eager.update()
    assert recorded.graphs and all(p.is_cuda for p in recorded.agent.parameters())
    theirs = eager.agent.state_dict()
    for name, tensor in recorded.agent.state_dict().items():
        torch.testing.assert_close(tensor.cpu(), theirs[name].cpu(), msg=name)
    obs = np.ones((1, 3 * SEEN.observed if "algo=drqv2" in agent else 3), np.float32)
    np.testing.assert_allclose(recorded.act(obs), eager.act(obs), atol=1e-5)


@on_a_pretend_gpu
def test_a_run_stays_on_its_gpu_under_auto_resumes_exactly_and_loads_on_the_cpu():
    chosen = (*SHORT, "algo=ddpg", "backend=auto", "network.normalize_obs=true")
    assert train("whole", *chosen, "device=cuda")["graphs"]
    train("broken", *chosen, "device=cuda", stop_at=44)
    assert train("broken", *chosen, "device=auto")["device"] == "cuda:0"
    assert outcome("broken") == outcome("whole")
    assert not rltrain.load_agent("whole").actor(torch.zeros(1, 1)).is_cuda


def chosen_device(*overrides, slot=0):
    needs = device.Needs({}, {})
    wanted = settings("device=auto", "backend=auto", *overrides)
    return str(device.find_device(wanted, slot, False, lambda: needs, pytest.fail))


@on_a_pretend_gpu
def test_auto_takes_a_gpu_for_wide_networks_and_pictures():
    machine.gpus = 2
    assert chosen_device("network.hidden=[128,128]") == "cpu"
    assert not torch.cuda.is_initialized()
    assert chosen_device(WIDE, "backend=native") == "cpu"
    assert [chosen_device(WIDE, slot=slot) for slot in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert chosen_device("algo=td7") == chosen_device(*PIXELS) == "cuda:0"
    assert chosen_device("device=cuda:1") == "cuda:1"


@on_a_pretend_gpu
def test_auto_keeps_a_simulators_gpu():
    simulator = ("env=batched_envs:OnGpu", "env.num_envs=2", "graphs=false")
    assert train("run", *SHORT, *simulator, "device=auto")["device"] == "cuda:0"


@pytest.mark.parametrize(
    ("fault", "says"), [({"free_bytes": 9}, "GiB free"), ({"is_broken": True}, "no kernel image")]
)
@on_a_pretend_gpu
def test_a_gpu_that_is_full_or_fails_means_the_cpu_or_one_message(fault, says):
    vars(machine).update(fault)
    chosen = (*SHORT, WIDE, "graphs=false")
    summary = train("run", *chosen, "device=auto")
    assert summary["device"] == "cpu" and says in summary["warnings"][0]
    with pytest.raises(rltrain.BadInput, match=f"^[^\n]*{says}[^\n]*use device=cpu.$"):
        rltrain.train(tiny(*chosen, "device=cuda"))


@on_a_pretend_gpu
def test_a_simulators_thread_and_a_capture_leave_each_other_alone():
    calls = []
    machine.other_thread = lambda: calls.append(torch.cuda.synchronize())
    learner = filled_learner("device=cuda", "algo=ddpg", "network.hidden=[8]")
    learner.update()
    assert learner.graphs and len(calls) == 3


@on_a_pretend_gpu
def test_a_transfer_in_an_update_is_found_before_the_capture():
    with pytest.raises(RuntimeError, match="called a synchronizing"):
        device.CUDA.record(lambda: torch.ones(2).cuda(), [], True)


@on_a_pretend_gpu
def test_a_simulator_that_uses_cuda_starts_in_a_subprocess():
    env = settings("env=lab_envs:UsesCuda", "env.subprocess=true").env
    with open_for_training(env, 0, pytest.fail) as envs:
        assert torch.cuda.is_initialized()
        assert envs.reset(envs.all_copies, [0]).shape == (1, 1)
