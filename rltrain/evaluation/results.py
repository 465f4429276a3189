"""The folder of an evaluation's results. It never takes the place of another's.

What the played episodes show: the table, the verdict, and the episodes worth a look.
"""

import base64
import csv
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rltrain.config.stored import scoring
from rltrain.control.task import PID
from rltrain.evaluation.grid import Grid, Played
from rltrain.evaluation.paired import Mean, Paired, verdict_for
from rltrain.evaluation.rollout import beyond_bounds, notices
from rltrain.policy.policy import Policy
from rltrain.support import files
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing, write_text
from rltrain.support.terminal import number, write_csv

if TYPE_CHECKING:
    from rltrain.control.review import Review

Table = tuple[list[str], list[list[str]]]  # the headings and the rows
MOST_NAMED = 6  # settings, in one part of a verdict


class Findings:
    def __init__(self, grid: Grid, policy: Policy, played: list[Played]) -> None:
        self.constants, step = policy.constant_entries(), policy.step
        self.options, self.points, self.played = grid.options, grid.points, played
        self.is_grid = bool(self.points[0].values)
        self.controllers = ["policy", "baseline"] if self.options.baseline else ["policy"]
        which = self.options.policy if isinstance(self.options.policy, str) else "kept"
        tasks = dict.fromkeys(point.settings.env.id for point in self.points)
        self.title = f"The {which} policy, saved at step {step:,}, on {', '.join(tasks)}"
        self.review: Review | None = None  # for a control task
        self._by_point: dict[tuple[str, int], list[Played]] = defaultdict(list)
        for one in played:
            self._by_point[one.controller, one.point].append(one)

    def of(self, controller: str, point: int) -> list[Played]:
        return self._by_point[controller, point]

    def returns(self, controller: str, point: int) -> list[float]:
        return [one.episode.total for one in self.of(controller, point)]

    def paired(self, point: int) -> Paired:
        return Paired.of(self.returns("policy", point), self.returns("baseline", point))

    def key_of(self, one: Played) -> dict[str, Any]:
        """The columns that tell an episode from the others."""
        values = self.points[one.point].values
        return {"controller": one.controller, **values, "seed": one.episode.seed}

    def rows(self) -> list[dict[str, Any]]:
        """One for each episode, all with the same keys."""
        rows = [self.key_of(one) | _figures(one) for one in self.played]
        names = dict.fromkeys(name for row in rows for name in row)
        return [names | row for row in rows]

    def verdict(self) -> str:
        return self._verdict() + verdict_for(self.points[0].settings.env).reservation()

    def _verdict(self) -> str:
        name = self.options.baseline
        if not self.is_grid and name:
            return verdict_for(self.points[0].settings.env).against(self.paired(0), name)
        if not self.is_grid:
            return (
                f"The policy's mean return is {_with_interval(Mean.of(self.returns('policy', 0)))}."
            )
        if name:
            return " ".join(self._grid_verdict(name))
        means = [fmean(self.returns("policy", i)) for i in range(len(self.points))]
        worst, best = (self.points[means.index(pick(means))].label for pick in (min, max))
        return (
            f"The policy's mean return runs from {number(min(means))} with {worst} "
            f"to {number(max(means))} with {best}."
        )

    def _grid_verdict(self, name: str) -> Iterator[str]:
        labels = defaultdict(list)
        for index, point in enumerate(self.points):
            labels[self.paired(index).outcome].append(point.label)
        yield f"The policy beats {name} in {len(labels['better'])} of {len(self.points)} settings."
        for outcome, words in (
            ("worse", "It is worse"),
            ("unclear", "There is no clear difference"),
        ):
            if named := labels[outcome]:
                more = f" and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
                yield f"{words} with {', '.join(named[:MOST_NAMED])}{more}."

    def notices(self) -> list[str]:
        """What limits the meaning of the figures."""
        found: dict[str, str] = {}
        for index, point in enumerate(self.points):
            episodes = [one.episode for one in self.of("policy", index)]
            found |= notices(episodes, point.settings.env.wanted_length)
        baselines = [one.episode for one in self.played if one.controller == "baseline"]
        if message := beyond_bounds(str(self.options.baseline), baselines):
            found["bounds"] = message
        if self.constants:
            found["constants"] = _never_varied(self.constants)
        asked = range(self.options.seed, self.options.seed + self.options.episodes)
        if late := sum(
            p.controller == "policy" and p.episode.seed not in asked for p in self.played
        ):
            found["skips"] = (
                f"{late:,} episodes failed, and those of later seeds stand in for them."
            )
        return [*found.values(), *(self.review.notices() if self.review else ())]

    def grid_table(self) -> Table:
        rows = []
        for index, point in enumerate(self.points):
            if self.options.baseline:
                policy, baseline, difference, wins, episodes = self.paired(index)
                cells = [number(policy), number(baseline), _with_interval(difference)]
                rows.append([point.label, *cells, f"{wins / episodes:.0%}"])
            else:
                rows.append([point.label, _with_interval(Mean.of(self.returns("policy", index)))])
        paired = ["Policy", "Baseline", "Difference [95%]", "Won"]
        return ["Setting", *(paired if self.options.baseline else ["Return [95%]"])], rows

    def means_table(self) -> Table:
        """Each figure's mean over all the episodes of each controller."""
        values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for one in self.played:
            for name, value in _figures(one).items():
                values[name][one.controller].append(value)
        rows = [
            [name, *(number(fmean(both[c])) if both[c] else "" for c in self.controllers)]
            for name, both in values.items()
        ]
        return ["Mean of", *(name.capitalize() for name in self.controllers)], rows

    def examples(self) -> dict[str, list[Played]]:
        """The policy's median and lowest return, each with the baseline's episode of that seed."""
        ranked = sorted(
            (one for one in self.played if one.controller == "policy"),
            key=lambda one: one.episode.total,
        )
        return {
            kind: [
                one
                for one in self.played
                if (one.point, one.episode.seed) == (chosen.point, chosen.episode.seed)
            ]
            for kind, chosen in (("typical", ranked[len(ranked) // 2]), ("worst", ranked[0]))
        }


def _never_varied(constants: dict[str, float]) -> str:
    named = [f"{name} = {value:g}" for name, value in constants.items()]
    more = f" and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
    return (
        f"These never varied in training, so the policy cannot follow a change in them: "
        f"{', '.join(named[:MOST_NAMED])}{more}."
    )


def _figures(one: Played) -> dict[str, Any]:
    episode = one.episode
    success = {} if episode.success is None else {"success": episode.success}
    return {"return": episode.total, "length": episode.length} | success | one.figures


def _with_interval(mean: Mean) -> str:
    return number(mean.value) + (f" [{mean.interval()}]" if mean.interval() else "")


RECORD, PAGE = "request.json", "eval.html"
RESULTS = (
    PAGE,
    "episodes.csv",
    "trace.csv",
    "returns.png",
    "grid-*.png",
    "typical.png",
    "worst.png",
    "step.png",
    "review.csv",
)


def _record(grid: Grid) -> str:
    """All that decides the results, but for the user's code."""
    options = asdict(grid.options)
    request = {
        "format": 1,
        "policy_sha256": hashlib.sha256(grid.policy_file.read_bytes()).hexdigest(),
        **{key: options[key] for key in ("baseline", "episodes", "seed", "trace")},
        **({"baseline_arguments": grid.baseline_kwargs} if grid.baseline_kwargs else {}),
        **({"policy": PID} if grid.options.policy == PID else {}),
        "grid": [point.values for point in grid.points],
        "settings": [scoring(asdict(point.settings)) for point in grid.points],
    }
    return json.dumps(request, indent=2) + "\n"


def _is_free(folder: Path, grid: Grid) -> bool:
    """Whether it is empty, or holds what the same request gave."""
    if (folder / RECORD).is_file():
        return (folder / RECORD).read_bytes() == _record(grid).encode()
    return not any(not file.name.startswith(".") for file in folder.glob("*"))


def _results_in(folder: Path) -> list[Path]:
    return [file for pattern in RESULTS for file in folder.glob(pattern)]


def check(folder: Path, grid: Grid) -> None:
    check_writable(folder, "to")
    if not _is_free(folder, grid):
        raise BadInput(
            f"{folder} holds other results or files, which are left as they are. "
            "Choose a new or an empty folder with to=."
        )
    files.refuse_to_overwrite(_results_in(folder))


def first_free(wanted: Path, grid: Grid, findings: Findings) -> Path:
    """That folder, or a numbered one beside it.

    The same request gives other results once the user has changed their plant or controller.
    """
    wanted = wanted if wanted.name not in ("", "..") else wanted.resolve()
    others = (wanted.with_name(f"{wanted.name}-{n}") for n in count(2))
    for folder in chain([wanted], others):
        if folder.is_file() or files.why_kept(_results_in(folder)):
            continue
        if _is_free(folder, grid) and _agrees(folder, findings):
            break
    return folder


def _agrees(folder: Path, findings: Findings) -> bool:
    if not (file := folder / "episodes.csv").exists():
        return True
    with file.open(encoding="utf-8", errors="replace", newline="") as stream:
        returns = [row.get("return") for row in csv.DictReader(stream)]
    return returns == [str(one.episode.total) for one in findings.played]


def write(folder: Path, grid: Grid, findings: Findings) -> Path:
    """Returns the page."""
    from rltrain.evaluation.plots import pictures  # late, as Matplotlib is slow to import
    from rltrain.support.pages import page

    rows, drawn = findings.rows(), pictures(findings)
    tables: dict[str, Any] = {"episodes.csv": chain([rows[0]], (row.values() for row in rows))}
    if grid.options.trace:
        tables["trace.csv"] = _steps(findings)
    if findings.review:
        tables["review.csv"] = findings.review.rows()
    images = [(picture, base64.b64encode(picture.png).decode()) for picture in drawn]
    make_folder(folder, "to")
    write_text(folder / RECORD, _record(grid))
    with files.listed(folder, [PAGE, *tables, *(picture.name for picture in drawn)]):
        for name, table in tables.items():
            write_csv(folder / name, table)
        for picture in drawn:
            with replacing(folder / picture.name) as partial:
                partial.write_bytes(picture.png)
        write_text(folder / PAGE, page("evaluation/page.html", findings=findings, images=images))
    return folder / PAGE


def _steps(findings: Findings) -> Iterator[list[Any]]:
    names = list(dict.fromkeys(name for one in findings.played for name in one.trace or ()))
    yield [*findings.key_of(findings.played[0]), *names]
    for one in findings.played:
        trace, key = one.trace or {}, findings.key_of(one).values()
        columns = [trace.get(name, [None] * one.episode.length) for name in names]
        yield from ([*key, *row] for row in zip(*columns, strict=True))
