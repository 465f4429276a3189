"""Features in pairs: each mix resumes exactly and exports, or is refused by name."""

from pathlib import Path

import pytest
from helpers import OWN_NETWORKS, PIXELS, outcome, tiny, toy, train
from pairs import pairwise

from rltrain.cli.main import main

FEATURES = {
    "algo": [
        "algo=td3",
        "algo=ddpg noise=ou",
        "algo=td7 algo.embedding=8 algo.target_every=9 noise=pink",
        "algo=sac",
        "algo=xqc",
        "algo=td3_bc",
        " ".join([*PIXELS, toy("Dot")]),
        "algo._target_=own_agents.Noisy precision=bf16",
        f"network.actor._target_=toy_networks.Dropping {OWN_NETWORKS[1]}",
    ],
    "backend": ["backend=native", "backend=torch"],
    "replay": ["replay=uniform hparams.n_step=3", "replay=lap", "replay=her"],
    "history": ["env.history=0", "env.history=2 network.normalize_obs=true"],
    "preset": ["preset=paper", "preset=auto"],
    "data": ["data.path=null", "data.path=log.csv"],
    "environments": ["", "env.num_envs=2", "env.num_envs=2 env.subprocess=true"],
}
# Parts of two options that cannot go together, and a word of the message.
REFUSED = {
    ("td3_bc", "data.path=null"): "data.path",
    ("td3_bc", "=lap"): "replay",
    ("td3_bc", "=her"): "replay",
    ("td3_bc", "num_envs"): "env.num_envs",
    ("xqc", "=lap"): "replay=lap",
    ("drqv2", "=lap"): "replay=lap",
    ("drqv2", "=her"): "replay=her",
    ("drqv2", "history=2"): "env.history",
    ("drqv2", "log.csv"): "data.path",
}
MIXES = list(pairwise(FEATURES.values(), REFUSED))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    pytest.importorskip("minari")
    file = tmp_path_factory.mktemp("log") / "log.csv"
    main(["record", "controllers:still", toy("Reach"), "noise=0.5", "episodes=9", f"to={file}"])
    return file.read_text()


@pytest.mark.parametrize("index", range(len(MIXES)))
def test_a_mix_resumes_exactly_and_exports(index, log, cli):
    mix = MIXES[index]
    if "drqv2" in mix:  # It has presets of its own, so it gets the keys that matter one by one.
        mix = mix.replace("preset=auto", "hparams.reward_scale=auto hparams.lr_schedule=cosine")
    Path("log.csv").write_text(log)
    online = () if "td3_bc" in mix else ("hparams.buffer_size=90", "hparams.warmup_steps=6")
    overrides = (toy("Reach"), *online, "steps=56", "eval.episodes=1", *mix.split())
    assert not [text for text in train("whole", *overrides)["warnings"] if "slower" in text], mix
    for stop_at in (34, None):
        train("broken", *overrides, stop_at=stop_at)
    assert outcome("broken") == outcome("whole"), mix
    has_c = "drqv2" not in mix and "network.actor" not in mix
    assert cli("export", "broken", "to=policy.c").code == (0 if has_c else 2), mix
    if mix.split()[0] not in [earlier.split()[0] for earlier in MIXES[:index]]:  # ONNX is slow
        pytest.importorskip("onnxruntime")
        assert cli("export", "broken").code == 0, mix


@pytest.mark.parametrize(("pair", "word"), REFUSED.items())
def test_the_other_pairs_are_refused_by_name_before_training(pair, word, cli):
    options = [option for feature in FEATURES.values() for option in feature]
    first, second = (next(option for option in options if part in option) for part in pair)
    needed = ["data.path=log.csv"] * ("td3_bc" in first)
    result = cli(*tiny(*needed, *first.split(), *second.split(), "out=run"))
    assert result.code == 2 and pair[0] in result.err and word in result.err
    assert not Path("run").exists()
