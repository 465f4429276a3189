"""Says what the episodes of `rltrain eval` show: a verdict, tables, notices and pictures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

from rltrain.evaluation.grid import Grid, Played
from rltrain.evaluation.paired import Mean, Paired, verdict_for
from rltrain.evaluation.rollout import beyond_bounds, notices
from rltrain.policy.policy import Policy
from rltrain.support.terminal import number

MOST_NAMED = 6  # A sentence lists so many things by name, and counts the rest.

Rows = Iterable[Iterable[Any]]  # The first row of a CSV file holds its headings.


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


class Picture(NamedTuple):
    file_name: str
    heading: str
    caption: str
    png: bytes


class Findings:
    """What the episodes at one setting show. A problem may subclass it, to show more."""

    is_grid = False

    def __init__(self, grid: Grid, policy: Policy, played: list[Played]) -> None:
        self.options = grid.options
        self.points = grid.points
        self.changes = grid.changes
        self.played = played
        self.constants = policy.constant_entries()
        self.controllers = ["policy", "baseline"] if self.options.baseline else ["policy"]
        self.wording = verdict_for(self.points[0].settings.env)
        which = self.options.policy if isinstance(self.options.policy, str) else "kept"
        env_ids = dict.fromkeys(point.settings.env.id for point in self.points)
        self.title = f"The {which} policy, saved at step {policy.step:,}, on {', '.join(env_ids)}"
        self._by_point: dict[tuple[str, int], list[Played]] = defaultdict(list)
        for one in played:
            self._by_point[one.controller, one.point].append(one)

    @property
    def needs_table(self) -> bool:
        """Whether there is more to show than the policy's mean return."""
        return bool(self.options.baseline)

    @property
    def passes(self) -> bool:
        """Whether the policy does all that its problem requires."""
        return True

    def returns(self, controller: str, point: int = 0) -> list[float]:
        return [one.episode.total for one in self._by_point[controller, point]]

    def paired(self, point: int = 0) -> Paired:
        return Paired.of(self.returns("policy", point), self.returns("baseline", point))

    def verdict(self) -> str:
        return self._conclusion() + self.wording.reservation()

    def _conclusion(self) -> str:
        if self.options.baseline:
            return self.wording.against(self.paired(), self.options.baseline)
        return f"The policy's mean return is {Mean.of(self.returns('policy'))}."

    def notices(self) -> list[str]:
        """Returns a sentence for each fact that limits the meaning of the figures."""
        by_kind: dict[str, str] = {}
        for index, point in enumerate(self.points):
            scores = [one.episode for one in self._by_point["policy", index]]
            by_kind |= notices(scores, point.settings.env.wanted_length)
        found = list(by_kind.values())

        scores = [one.episode for one in self.played if one.controller == "baseline"]
        clipping = beyond_bounds(str(self.options.baseline), scores)
        if clipping:
            found.append(clipping)
        if self.constants:
            entries = [f"{name} = {value:g}" for name, value in self.constants.items()]
            found.append(
                "These observations never varied in training, so the policy cannot follow a change "
                f"in them: {_listed(entries)}."
            )
        asked = range(self.options.seed, self.options.seed + self.options.episodes)
        seeds = [one.episode.seed for one in self.played if one.controller == "policy"]
        failed = sum(seed not in asked for seed in seeds)
        if failed:
            found.append(f"{failed:,} episodes failed, and episodes with later seeds replace them.")
        return found

    def table(self) -> Table:
        """Returns the table that the terminal and the top of the page show."""
        return self.means_table()

    def means_table(self) -> Table:
        """Returns each figure's mean over all the episodes of each controller."""
        values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for one in self.played:
            for name, value in _figures(one).items():
                values[name][one.controller].append(value)
        rows = []
        for name, by_controller in values.items():
            samples = [by_controller[controller] for controller in self.controllers]
            rows.append([name] + [number(fmean(sample)) if sample else "" for sample in samples])
        return Table(["Mean of"] + [name.capitalize() for name in self.controllers], rows)

    def method(self) -> str:
        """Returns what the page must explain besides its usual note on the method."""
        return ""

    def listing(self) -> list[str]:
        """Returns the lines that state the policy's control law, if it has one."""
        return []

    def pictures(self) -> list[Picture]:
        from rltrain.evaluation import plots  # The import is late, since Matplotlib's is slow.

        return [*plots.of_returns(self), *self.episode_pictures()]

    def episode_pictures(self) -> list[Picture]:
        """Returns the pictures that show single episodes over time."""
        from rltrain.evaluation import plots

        return plots.of_episodes(self) if self.options.trace else []

    def csv_files(self) -> dict[str, Rows]:
        """Returns the rows of each CSV file, by the file's name."""
        rows = self.rows()
        files: dict[str, Rows] = {"episodes.csv": [rows[0], *(row.values() for row in rows)]}
        if self.options.trace:
            files["trace.csv"] = self._trace_rows()
        return files

    def rows(self) -> list[dict[str, Any]]:
        """Returns a row for each episode. All rows have the same keys."""
        changed = {"changed": " ".join(self.changes)} if self.changes else {}
        rows = [self._key_columns(one) | _figures(one) | changed for one in self.played]
        blank = dict.fromkeys(name for row in rows for name in row)
        return [blank | row for row in rows]

    def _trace_rows(self) -> Iterator[list[Any]]:
        names = list(dict.fromkeys(name for one in self.played for name in one.trace or ()))
        yield [*self._key_columns(self.played[0]), *names]
        for one in self.played:
            key = self._key_columns(one).values()
            trace = one.trace or {}
            columns = [trace.get(name, [None] * one.episode.length) for name in names]
            for row in zip(*columns, strict=True):
                yield [*key, *row]

    def _key_columns(self, one: Played) -> dict[str, Any]:
        """Returns the columns that tell an episode from the others."""
        values = self.points[one.point].values
        return {"controller": one.controller, **values, "seed": one.episode.seed}


class GridFindings(Findings):
    """What the episodes at several settings show. Every problem's grid is shown in this way."""

    is_grid = True

    @property
    def needs_table(self) -> bool:
        return True

    def _conclusion(self) -> str:
        if self.options.baseline:
            return self._against(self.options.baseline)
        means = [fmean(self.returns("policy", index)) for index in range(len(self.points))]
        worst = self.points[means.index(min(means))]
        best = self.points[means.index(max(means))]
        return (
            f"The policy's mean return runs from {number(min(means))} with {worst.label} "
            f"to {number(max(means))} with {best.label}."
        )

    def _against(self, baseline: str) -> str:
        labels = defaultdict(list)
        for index, point in enumerate(self.points):
            labels[self.paired(index).outcome].append(point.label)
        wins = len(labels["better"])
        text = f"The policy beats {baseline} in {wins} of {len(self.points)} settings."
        if labels["worse"]:
            text += f" It is worse with {_listed(labels['worse'])}."
        if labels["unclear"]:
            text += f" There is no clear difference with {_listed(labels['unclear'])}."
        return text

    def table(self) -> Table:
        rows = [[point.label, *self._cells(index)] for index, point in enumerate(self.points)]
        if self.options.baseline:
            return Table(["Setting", "Policy", "Baseline", "Difference [95%]", "Won"], rows)
        return Table(["Setting", "Return [95%]"], rows)

    def _cells(self, point: int) -> list[str]:
        if not self.options.baseline:
            return [str(Mean.of(self.returns("policy", point)))]
        paired = self.paired(point)
        won = f"{paired.wins / paired.episodes:.0%}"
        return [number(paired.policy), number(paired.baseline), str(paired.difference), won]


def _figures(one: Played) -> dict[str, Any]:
    figures = {"return": one.episode.total, "length": one.episode.length}
    if one.episode.success is not None:
        figures["success"] = one.episode.success
    return figures | one.figures


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        text += f" and {len(names) - MOST_NAMED} more"
    return text
