"""Writes an evaluation's findings into a folder, and never over those of another evaluation.

The folder keeps the request that filled it. Only the same request may write there again, and only
if the returns come out the same.
"""

import base64
import csv
import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rltrain.config.problems import BUILT_IN
from rltrain.config.stored import scoring
from rltrain.evaluation.grid import Grid
from rltrain.evaluation.results import Findings
from rltrain.support import files
from rltrain.support.errors import BadInput
from rltrain.support.terminal import write_csv

REQUEST = "request.json"
PAGE = "eval.html"
# An evaluation of any problem writes only files that match these patterns.
RESULTS = (
    PAGE,
    "episodes.csv",
    "trace.csv",
    "returns.png",
    "grid-*.png",
    "typical.png",
    "worst.png",
    "step.png",
    "load.png",
    "sensitivity.png",
    "review.csv",
)


def check(folder: Path, grid: Grid) -> None:
    """Refuses a folder that this request may not write into, before any episode is played."""
    files.check_writable(folder, "to")
    if not _is_free(folder, grid):
        raise BadInput(
            f"{folder} holds other results or files, which are left as they are. "
            "Choose a new or an empty folder with to=."
        )
    files.refuse_to_overwrite(_results_in(folder))


def first_free(wanted: Path, grid: Grid, findings: Findings) -> Path:
    """Returns the wanted folder, or a numbered one beside it if that holds other results.

    The same request gives other returns once the user has changed their environment or controller.
    """

    def suits(folder: Path) -> bool:
        return _is_free(folder, grid) and _has_no_other_returns(folder, findings)

    return files.free_folder(wanted, _results_in, suits)


def write(folder: Path, grid: Grid, findings: Findings) -> Path:
    """Writes the request, the CSV files, the pictures and the page. Returns the page's path."""
    from rltrain.support.pages import page  # The import is late, since Matplotlib's is slow.

    tables = findings.csv_files()
    pictures = findings.pictures()
    images = [(picture, base64.b64encode(picture.png).decode()) for picture in pictures]
    files.make_folder(folder, "to")
    files.write_text(folder / REQUEST, _request(grid))
    with files.listed(folder, [PAGE, *tables, *(picture.file_name for picture in pictures)]):
        for name, rows in tables.items():
            write_csv(folder / name, rows)
        for picture in pictures:
            with files.replacing(folder / picture.file_name) as partial:
                partial.write_bytes(picture.png)
        html = page("evaluation/page.html", findings=findings, images=images)
        files.write_text(folder / PAGE, html)
    return folder / PAGE


def _request(grid: Grid) -> str:
    """Returns all that decides the results, except the user's code, as JSON."""
    options = grid.options
    request: dict[str, Any] = {
        "format": 1,
        "policy_sha256": hashlib.sha256(grid.policy_file.read_bytes()).hexdigest(),
        "baseline": options.baseline,
        "episodes": options.episodes,
        "seed": options.seed,
        "trace": options.trace,
    }
    if grid.baseline_kwargs:
        request["baseline_arguments"] = grid.baseline_kwargs
    if options.policy in BUILT_IN:  # The checksum alone does not tell these from the policy.
        request["policy"] = options.policy
    request["grid"] = [point.values for point in grid.points]
    request["settings"] = [scoring(asdict(point.settings)) for point in grid.points]
    return json.dumps(request, indent=2) + "\n"


def _is_free(folder: Path, grid: Grid) -> bool:
    """Whether the folder was filled by the same request, or holds hidden files at most."""
    if (folder / REQUEST).is_file():
        return (folder / REQUEST).read_bytes() == _request(grid).encode()
    return all(file.name.startswith(".") for file in folder.glob("*"))


def _results_in(folder: Path) -> list[Path]:
    return [file for pattern in RESULTS for file in folder.glob(pattern)]


def _has_no_other_returns(folder: Path, findings: Findings) -> bool:
    file = folder / "episodes.csv"
    if not file.exists():
        return True
    with file.open(encoding="utf-8", errors="replace", newline="") as stream:
        returns = [row.get("return") for row in csv.DictReader(stream)]
    return returns == [str(one.episode.total) for one in findings.played]
