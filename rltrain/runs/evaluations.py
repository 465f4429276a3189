"""Reads and writes eval.csv, which has a row for each evaluation of a run."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rltrain.support.errors import BadInput
from rltrain.support.terminal import write_csv


class Evaluation(NamedTuple):
    """One row. The names of the fields are the file's header."""

    step: int
    return_mean: float
    return_std: float
    length_mean: float
    success_rate: float | None  # This is None where the environment reports no success.


def write(path: Path, rows: Iterable[Evaluation]) -> None:
    write_csv(path, (Evaluation._fields, *rows))


def read(path: Path) -> list[Evaluation]:
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            _, *lines = csv.reader(file)
        return [
            Evaluation(
                step=int(step),
                return_mean=float(mean),
                return_std=float(std),
                length_mean=float(length),
                success_rate=float(success) if success else None,
            )
            for step, mean, std, length, success in lines
        ]
    except (OSError, ValueError, csv.Error) as error:
        raise BadInput(f"{path} is damaged ({error}). Restore it from a copy.") from None
