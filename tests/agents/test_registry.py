import pytest
import torch
from helpers import ROOT, settings

from rltrain.agents.base import NetworkSpec, agent_class
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.parse import by_name
from rltrain.config.schema import Algo
from rltrain.policy.pictures import Picture
from rltrain.training import build


def test_the_registry_the_schema_and_the_configs_name_the_same_algorithms():
    files = {file.stem for file in (ROOT / "configs/algo").glob("*.yaml")}
    assert ALGORITHMS.keys() == by_name(Algo).keys() == files


@pytest.mark.parametrize("name", [name for name, a in ALGORITHMS.items() if not a.unrolls])
def test_the_footprint_is_close_to_what_is_built(name):
    algorithm = ALGORITHMS[name]
    chosen = settings(
        f"algo={name}", "network.hidden=[256,256]", *["data.path=x"] * algorithm.offline
    )
    picture = Picture(0, 24, 24, 1, False, 0, 255, 576, False) if algorithm.sees_pictures else None
    spec = NetworkSpec(3 * 576 if picture else 3, 2, chosen.algo, chosen.network, picture)
    agent = build.make_agent(chosen, spec, abs, torch.zeros(0))
    trained = sum(p.numel() for p in agent.parameters() if p.requires_grad)
    weights, _ = agent_class(name).footprint(spec)
    assert 0.9 < weights / trained < 1.5
