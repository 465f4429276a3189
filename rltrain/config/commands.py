"""The keys of the commands that work on saved runs. Their defaults are in configs/commands/."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rltrain.config.parse import Rule
from rltrain.config.schema import (
    MOST_EPISODES,
    ColumnName,
    Count,
    Jobs,
    NonNegative,
    Whole,
    within,
)

Episodes = Annotated[int, within(1, MOST_EPISODES)]
WhichPolicy = Literal["latest", "best", "pid", "lqg"] | Whole  # A number is a kept policy's step.


@dataclass(frozen=True)
class EvalCommand:
    """The keys of `rltrain eval`."""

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
    """The keys of `rltrain export`."""

    policy: WhichPolicy
    to: str | None
    wrappers_applied: bool
    allow_failing: bool


@dataclass(frozen=True)
class FitCommand:
    """The keys of `rltrain fit`."""

    inputs: list[ColumnName] | ColumnName
    outputs: list[ColumnName] | ColumnName
    to: str | None
    dt: Annotated[float, Rule("at least 1e-30", lambda x: x >= 1e-30)] | None
    seed: Whole


@dataclass(frozen=True)
class RecordCommand:
    """The keys of `rltrain record`."""

    policy: WhichPolicy
    episodes: Episodes
    seed: Whole
    noise: NonNegative
    to: str | None


@dataclass(frozen=True)
class ReportCommand:
    """The keys of `rltrain report`."""

    to: str | None
    metric: str
    better: Literal["higher", "lower"] | None
    x: Literal["steps", "time"] | None
    labels: Any  # The report checks this {name: label} itself, since a name may be a number.
    ylabel: str | None
    at: Count | None
    smooth: Count
    reference: str | None
