"""The folder of an evaluation's results. It never takes the place of another's."""

import base64
import csv
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Any

from rltrain.config.compare import scoring
from rltrain.config.task import PID
from rltrain.evaluation.findings import Findings
from rltrain.evaluation.grid import Grid
from rltrain.support import outputs
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing, write_text
from rltrain.support.text import write_csv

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
    outputs.refuse_to_overwrite(_results_in(folder))


def first_free(wanted: Path, grid: Grid, findings: Findings) -> Path:
    """That folder, or a numbered one beside it.

    The same request gives other results once the user has changed their plant or controller.
    """
    wanted = wanted if wanted.name not in ("", "..") else wanted.resolve()
    others = (wanted.with_name(f"{wanted.name}-{n}") for n in count(2))
    for folder in chain([wanted], others):
        if folder.is_file() or outputs.why_kept(_results_in(folder)):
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
    from rltrain.evaluation.report.style import page

    rows, drawn = findings.rows(), pictures(findings)
    tables: dict[str, Any] = {"episodes.csv": chain([rows[0]], (row.values() for row in rows))}
    if grid.options.trace:
        tables["trace.csv"] = _steps(findings)
    if findings.review:
        tables["review.csv"] = findings.review.rows()
    images = [(picture, base64.b64encode(picture.png).decode()) for picture in drawn]
    make_folder(folder, "to")
    write_text(folder / RECORD, _record(grid))
    with outputs.listed(folder, [PAGE, *tables, *(picture.name for picture in drawn)]):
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
