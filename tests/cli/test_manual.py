"""The manual's commands at a small size, its links, and the scripts that it names."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:this in\s`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
SMALL = ["backend=torch", "eval.episodes=2", "steps=60", "hparams.batch_size=8"]


def shrunk(words):
    first = words[0]
    if first == "eval":
        return [*words, "episodes=2"]
    if first == "record":
        return [*words, "episodes=4"]
    if first == "resume":
        return [*words[:2], "steps=70"]
    if first in ("export", "report", "fit", "--config-name"):
        return words
    words = [
        w.replace("range(5)", "0").replace("ddpg,", "") for w in words if not w.startswith("steps=")
    ]
    if any(word.endswith(".yaml") for word in words):
        return [*words, *SMALL[:2], "steps=2"]
    more = ["hydra.sweeper.n_trials=1"] if "tune=td3" in words else []
    more += ["steps=600"] if "env.num_envs=256" in words else []
    more += [] if "algo=td3_bc" in words else ["hparams.warmup_steps=40"]
    return [*words, *(w for w in SMALL if "env=none" not in words or "eval" not in w), *more]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if re.search(r"^rltrain ", p.read_text(), re.M)], ids=lambda p: p.stem
)
def test_its_commands_run(page, cli, quick_tuning):
    shutil.copytree(
        ROOT / "examples", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs")
    )
    for file, language, text in BLOCK.findall(page.read_text()):
        if file:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(text)
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "python":  # it writes a log, of which ten episodes are enough
                log = subprocess.check_output([sys.executable, words[0]], text=True)
                Path(words[-1]).write_text("\n".join(log.splitlines()[:1501]))
            elif program == "rltrain":
                with mock.patch.multiple("rltrain.control.sysid.search", STARTS=3, MEMBERS=2):
                    result = cli(*shrunk(words))
                assert result.code == 0, f"{line}\n{result.err}"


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


def test_the_scripts_import_only_what_exists():
    """They take too long to run here, and would otherwise break unnoticed when code moves."""
    scripts = [file for file in (ROOT / "scripts").iterdir() if file.is_file()]
    sources = [text for file in scripts if "python3" in (text := file.read_text()).split("\n")[0]]
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("rltrain")]
    assert ours
    for node in ours:
        exec(ast.unparse(node), {})
