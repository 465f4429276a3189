"""The manual's commands at a small size, and its links."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from shortcuts import with_rough_fits, without_drawing

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:this in\s`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
WITH_COMMANDS = [page for page in PAGES if re.search(r"^rltrain ", page.read_text(), re.M)]


def steps_of(page):
    """Yields each file that the page tells its reader to save, and each command, in their order."""
    for file, language, text in BLOCK.findall(page.read_text()):
        if file:
            yield ["save", file, text]
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                yield shlex.split(line, comments=True)


def shrunk(words):
    """Returns the arguments of a command at the smallest size that still does its work."""
    command = words[0]
    if command == "eval":
        return [*words, "episodes=2"]
    if command == "record":
        return [*words, "episodes=4"]
    if command == "resume":
        return [*words[:2], "steps=70"]
    if command in ("export", "report", "fit", "--config-name"):
        return words
    words = [word for word in words if not word.startswith("steps=")]
    words = [word.replace("range(5)", "0").replace("ddpg,", "") for word in words]
    words.append("backend=torch")  # Compiling would take longer than the run.
    if "env=none" not in words:
        words.append("eval.episodes=2")
    if "env=heater.yaml" in words:  # The tests tune too briefly for an overshoot of 5%.
        words += ["env.duration=300", "env.outputs.wall.require.overshoot=10"]
    elif any(word.endswith(".yaml") for word in words):
        words.append("env.duration=1")
    if any(word.endswith(".yaml") for word in words):
        return [*words, "steps=1", "hparams.batch_size=4"]
    words.append("steps=600" if "env.num_envs=256" in words else "steps=60")
    words.append("hparams.batch_size=8")
    if "algo=td3_bc" not in words:
        words.append("hparams.warmup_steps=56")
    if "tune=td3" in words:
        words.append("hydra.sweeper.n_trials=1")
    return words


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
@with_rough_fits
@without_drawing
def test_its_commands_run(page, cli, quick_tuning):
    shutil.copytree(
        ROOT / "examples", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs")
    )
    steps = list(steps_of(page))
    if page.name == "README.md":  # The commands that it shares with control.md are run there.
        shared = list(steps_of(ROOT / "docs/control.md"))
        steps = [step for step in steps if step not in shared]
    for program, *words in steps:
        if program == "save":
            name, text = words
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        elif program == "python":  # The script writes a log, of which ten episodes are enough.
            log = subprocess.check_output([sys.executable, words[0]], text=True)
            Path(words[-1]).write_text("\n".join(log.splitlines()[:1501]))
        elif program == "rltrain":
            result = cli(*shrunk(words))
            assert result.code == 0, f"{shlex.join(words)}\n{result.out}{result.err}"


def test_its_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name}: {target}"
