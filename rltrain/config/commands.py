"""The keys of the commands that work on saved runs. Their defaults are in configs/commands/."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rltrain.config.schema import (
    MOST_EPISODES,
    ColumnName,
    Count,
    Jobs,
    NonNegative,
    Positive,
    Whole,
    within,
)

Episodes = Annotated[int, within(1, MOST_EPISODES)]
WhichPolicy = Literal["latest", "best", "pid"] | Whole  # or the step of one that was kept


@dataclass(frozen=True)
class EvalCommand:
    policy: WhichPolicy
    episodes: Episodes
    seed: Whole
    baseline: str | None
    to: str | None
    trace: bool
    video: bool
    render: bool
    jobs: Jobs


@dataclass(frozen=True)
class ExportCommand:
    policy: WhichPolicy
    to: str | None
    wrappers_applied: bool


@dataclass(frozen=True)
class FitCommand:
    inputs: list[ColumnName] | ColumnName
    outputs: list[ColumnName] | ColumnName
    to: str | None
    dt: Positive | None
    seed: Whole


@dataclass(frozen=True)
class RecordCommand:
    policy: WhichPolicy
    episodes: Episodes
    seed: Whole
    noise: NonNegative
    to: str | None


@dataclass(frozen=True)
class ReportCommand:
    to: str | None
    metric: str
    better: Literal["higher", "lower"] | None
    x: Literal["steps", "time"] | None
    labels: Any  # {name: label}, where a name may be a number. The report checks it
    ylabel: str | None
    at: Count | None
    smooth: Count
    reference: str | None
