import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import OWN_NETWORKS, toy, train

import rltrain
from rltrain.export import c_network
from rltrain.policy.normalizer import IGNORED_STD, MIN_STD
from rltrain.runs import tensor_file

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
STRICT = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-O2"]
BUILDS = [
    (compiler, flags)
    for compiler in filter(shutil.which, ("cc", "clang"))
    for flags in ([], ["-O3", "-ffast-math"])
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with layers of 1, 16, 16 and 1 units, which the tests only read."""
    folder = tmp_path_factory.mktemp("plain") / "run"
    train(folder, "steps=45")
    return folder


class Compiled:
    def __init__(self, source, prefix, size=1, compiler="cc", flags=()):
        # A process loads each path only once, so every build needs a name of its own.
        library = Path(f"{prefix}-{compiler}-{len(flags)}.so").absolute()
        # Linking with -ffast-math would change how this whole process rounds.
        build = [compiler, "-std=c99", *STRICT, *flags, "-fPIC", "-c", source, "-o", "code.o"]
        subprocess.run(build, check=True)
        subprocess.run([compiler, "-shared", "code.o", "-o", library, "-lm"], check=True)
        if shutil.which("c++") and compiler == "cc" and not flags:
            subprocess.run(["c++", "-x", "c++", *STRICT, "-fsyntax-only", source], check=True)
        code = ctypes.CDLL(library)
        self.size = size
        self.state = np.full(1000, 77, np.uint32)  # This is memory that nobody has cleared.
        self.reset = lambda: code[f"{prefix}_reset"](self.state.ctypes)
        self.act = code[f"{prefix}_act"]

    def __call__(self, obs):
        obs = np.float32(obs)
        action = np.empty(self.size, np.float32)
        self.status = self.act(self.state.ctypes, obs.ctypes, action.ctypes)
        return action


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("Kelvin", "network.normalize_obs=true env.history=3"),
        ("Nested", "network.activation=gelu network.layer_norm=true env.history=1"),
        ("Kelvin", "algo=xqc network.normalize_obs=true env.history=1"),
        ("Grid", "network.activation=silu network.hidden=[5]"),
        ("Lopsided", "network.activation=leaky_relu network.hidden=[7,19,3] env.history=2"),
        ("Aim", "algo=td7 algo.embedding=8 network.activation=tanh network.normalize_obs=true"),
    ],
)
def test_the_c_code_acts_as_the_policy_does(cli, name, mix):
    train("run", toy(name), "hparams.actor_lr=0.003", "steps=70", *mix.split())
    assert "code matches the policy" in cli("export", "run", "to=out/plant.c").out
    env = gym.make(f"toy_envs:toy/{name}-v0").unwrapped
    policy = rltrain.load_policy("run")
    code = Compiled("out/plant.c", "plant", policy.actions.size)
    for seed in range(2):
        obs = env.reset(seed=seed)[0]
        policy.reset()
        code.reset()
        for _ in range(10):
            action = code(gym.spaces.flatten(env.observation_space, obs))
            np.testing.assert_allclose(action, policy(obs).ravel(), rtol=1e-4, atol=1e-5)
            obs = env.step(action.reshape(env.action_space.shape).astype(env.action_space.dtype))[0]


@pytest.mark.parametrize("history", [0, 2])
def test_a_non_finite_input_is_rejected_and_holds_the_last_action(cli, history):
    train("run", f"env.history={history}", "network.normalize_obs=true", "steps=45")
    cli("export", "run", "to=plant.c")
    for compiler, flags in BUILDS:
        code = Compiled("plant.c", "plant", 1, compiler, flags)
        code.reset()
        first = code([0.3])
        second = code([-0.2])
        code.reset()
        dirty = [(code([x]), code.status) for x in (np.nan, 0.3, np.inf, -np.inf, -0.2)]
        assert dirty == [(0, 1), (first, 0), (first, 1), (first, 1), (second, 0)], (compiler, flags)
        assert code.state[0] == 3


@pytest.mark.parametrize(("std", "reading"), [(MIN_STD, 60.1), (IGNORED_STD, 90)])
def test_an_entry_that_never_varied_adds_nothing(cli, std, reading):
    train("run", "network.normalize_obs=true", "steps=45")
    file = Path("run/policy.safetensors")
    state = tensor_file.load(file, "policy")
    state["weights"]["normalizer.mean"].fill_(60.1)
    state["weights"]["normalizer.std"].fill_(std)
    tensor_file.save(file, "policy", state)
    assert "code matches the policy" in cli("export", "run", "to=plant.c").out
    expected = rltrain.load_policy("run")([60.1])
    for compiler, flags in BUILDS:
        fused = ["-march=native"] if flags and platform.machine() == "x86_64" else []
        code = Compiled("plant.c", "plant", 1, compiler, flags + fused)
        code.reset()
        np.testing.assert_allclose(
            code([reading]), expected, atol=1e-6, err_msg=f"{compiler} {flags}"
        )


def test_long_names_link_together(cli, run):
    names = [f"conveyor_speed_controller_{side}" for side in ("left", "right")]
    for name in names:
        cli("export", run, f"to={name}.c")
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    calls = "".join(f"{{ {n}_state s; {n}_reset(&s); {n}_act(&s, x, y); }}" for n in names)
    Path("main.c").write_text(f"{includes}int main(void) {{ float x[1] = {{0}}, y[1]; {calls} }}\n")
    subprocess.run(["cc", *STRICT, *Path().glob("*.c"), "-lm"], check=True)


def test_code_that_fails_to_compile_is_not_written(cli, run, monkeypatch):
    for compiler in ("false", "no-such-compiler", "cc -Dlinear=1"):
        monkeypatch.setenv("CC", compiler)
        result = cli("export", run, "to=out/plant.c")
        assert result.code == 1 and compiler.split()[0] in result.err and not Path("out").exists()


def test_a_boards_compiler_leaves_the_check_to_this_machines(cli, run, monkeypatch):
    monkeypatch.setenv("CC", "cc -c")  # What this command makes does not run here either.
    assert "code matches the policy" in cli("export", run, "to=plant.c").out


def test_any_name_and_any_text_give_valid_c(cli, monkeypatch):
    monkeypatch.setattr("rltrain.export.c.EPISODES", 1)
    odd = "*/ #error ??/\n/* é\\"

    class Odd(gym.wrappers.TransformObservation):
        def __init__(self):
            env = gym.make("toy_envs:toy/Aim-v0")
            super().__init__(
                env, lambda obs: {odd: obs}, gym.spaces.Dict({odd: env.observation_space})
            )

    tiny = {"steps": 20, "network.hidden": [4], "eval.episodes": 0, "backend": "torch"}
    rltrain.train(tiny | {"out": "run"}, env=Odd)
    for name, prefix in {
        '2 "b"??-.c': "policy_2_b",
        "电机.c": "policy",
        "int.c": "int",
        "_a-b.c": "a_b",
    }.items():
        assert "code matches the policy" in cli("export", "run", f"to={name}").out
        assert Compiled(name, prefix).act


def test_what_is_not_checked_is_said_and_what_is_wrong_is_not_written(cli, run, monkeypatch):
    train("own", *OWN_NETWORKS, "steps=41")
    assert "ONNX" in cli("export", "own", "to=own.c").err
    Path("mine.h").write_text("the user's own")
    assert "rltrain did not write it" in cli("export", run, "to=mine.c").err
    monkeypatch.setitem(c_network.FORMULAS, "relu", ("{0}", 0))
    assert "differs from the policy" in cli("export", run, "to=wrong.c").err
    assert [file.name for file in Path().glob("*.[ch]")] == ["mine.h"]
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "has not been checked" in cli("export", run, "to=plant.c").out


def test_the_header_counts_bytes_and_multiplications(cli, run):
    cli("export", run, "to=plant.c")
    products = 16 + 16 * 16 + 16
    biases = 16 + 16 + 1
    bounds = 4
    header = Path("plant.h").read_text()
    assert f"takes {products + 1} multiplications" in header and "from -1 to 1" in header
    assert f"constants take {4 * (products + biases + bounds)} bytes" in header
