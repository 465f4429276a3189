"""Decides which of a table's columns means what, from the settings and the columns' names."""

import re
from itertools import combinations

from rltrain.config.schema import Data
from rltrain.logs.files import TableFile
from rltrain.logs.formula import RULES, Formula
from rltrain.logs.text import plain_name
from rltrain.logs.time import NO_CLOCK
from rltrain.support.errors import BadInput

# For each key, the plain names of the columns that it takes if it is not set, best first.
USUAL = {
    "observation": (r"obs(ervation)?\d*", r"observations\d*"),
    "action": (r"act(ion)?\d*", r"actions\d*"),
    "reward": ("reward", "rewards"),
    "episode": ("episode", "(episode|ep|traj|trajectory)(s|id|index|no|nr|number)?"),
    "terminated": ("terminated", "terminations?"),
    "truncated": ("truncated", "truncations?|timeouts"),
    "time": (),
    "next_observation": (),
}
# What these mean depends on their cells.
TIME = (
    "t(stamp|s|ms|us|μs|sec)?|"
    "((sim|elapsed|date|local)?time|zeit|uhrzeit|temps|tiempo|tempo|elapsed|date|datum|xvalue)"
    "(stamp|stempel)?(s|ms|us|μs|ns|secs?|seconds|min|minutes|h|hours|utc)?"
)
COUNTER = "step"
VAGUE_TIME = ".*(time|zeit).*|t(out|min|h)|steps|sample|index|frame|seconds"
DONE = "dones?|terminals?|timeout"
RUN = "(run|trial)(id|no|nr|number)?"

NEEDED = ("observation", "action", "reward")
SEVERAL = ("observation", "action", "next_observation")
STRUCTURE = {"episode", "terminated", "truncated", "time"}


def given(settings: Data, key: str) -> list[str]:
    value = getattr(settings, key)
    names = value if isinstance(value, list) else [value]
    return [str(name) for name in names if name is not None]


def table_keys(settings: Data) -> list[str]:
    """Those that are set, and mean nothing to other formats."""
    return [f"data.{key}" for key in (*USUAL, "missing", "encoding") if given(settings, key)]


def expected_names(settings: Data) -> str:
    """A pattern for the plain names that a header may hold."""
    named = [plain_name(name) for key in USUAL for name in given(settings, key)]
    return "|".join([*named, *(name for names in USUAL.values() for name in names), TIME, COUNTER])


class Columns:
    def __init__(self, file: TableFile, settings: Data) -> None:
        self.path, self.names, self.separator = file.path, file.names, file.separator
        self.has_no_clock = settings.time == NO_CLOCK and NO_CLOCK not in file.names
        self.formula: Formula | None = None
        self.variables: dict[str, int] = {}  # the formula's, and their places
        self.places = {key: self._named(key, given(settings, key)) for key in USUAL}
        for key in USUAL:
            if not given(settings, key):
                self.places[key] = self._usual(key)
        self._refuse_clashes()
        self.successors = self.places["next_observation"] or self._likely_successors()

    def unused(self, pattern: str = ".*") -> list[int]:
        used = {place for places in self.places.values() for place in places}
        used |= set(self.variables.values())
        names = enumerate(map(plain_name, self.names))
        return [place for place, name in names if place not in used and re.fullmatch(pattern, name)]

    def _likely_successors(self) -> list[int]:
        """Columns such as next_y or y_next, if every observed column has one."""
        places = []
        for place in self.places["observation"]:
            name = plain_name(self.names[place])
            places += self.unused(f"next{name}|{name}next")[:1]
        return places if len(places) == len(self.places["observation"]) else []

    def _named(self, key: str, names: list[str]) -> list[int]:
        if key == "time" and self.has_no_clock:
            return []
        if key == "reward" and names and names[0] not in self.names:
            return self._reward(names[0])
        return [place for name in names for place in self._find(key, name)]

    def _reward(self, text: str) -> list[int]:
        """A formula comes first, or -cost would be the column cost, as signs do not matter."""
        try:
            formula = Formula(text)
            found = {v: self._find("reward", name)[0] for v, name in formula.columns.items()}
        except BadInput:
            if plain_name(text) not in map(plain_name, self.names) or text[0] == "-":
                raise
            return self._find("reward", text)
        if text.isidentifier():
            return list(found.values())
        self.formula, self.variables = formula, found
        return []

    def _find(self, key: str, wanted: str) -> list[int]:
        found = [place for place, name in enumerate(self.names) if name == wanted]
        entry = re.compile(re.escape(wanted) + r"\[\d+\]")
        entries = [place for place, name in enumerate(self.names) if entry.fullmatch(name)]
        if not found and entries and key in SEVERAL:
            return entries
        plain = enumerate(map(plain_name, self.names))
        found = found or [place for place, name in plain if name == plain_name(wanted)]
        if len(found) != 1:
            fault = "several columns" if found else "no column"
            raise BadInput(
                f"data.{key}: {self.path} has {fault} named {wanted!r}. {self._listed(key)}"
            )
        return found

    def _usual(self, key: str) -> list[int]:
        found = next(filter(None, map(self.unused, USUAL[key])), [])
        if key == "reward" and not found:
            raise BadInput(
                f"{self.path} has no reward. Set data.reward to a column, or to a formula such as "
                f"data.reward='-abs(setpoint - y)'. {self._listed(key)}"
            )
        if key in NEEDED and not found:
            raise BadInput(f"Set data.{key} to say where {self.path} has that. {self._listed(key)}")
        if key not in SEVERAL:
            return self._find(key, self.names[found[0]]) if found else []
        return sorted(found, key=lambda place: int(re.sub(r"\D", "", self.names[place]) or 0))

    def _listed(self, key: str) -> str:
        listed = f"Its columns are: {', '.join(self.names)}."
        if not all(map(str.isascii, self.names)):
            listed += " If those look garbled, set data.encoding."
        return f"{listed} {RULES}" if key == "reward" else listed

    def _refuse_clashes(self) -> None:
        uses = [(key, place) for key, places in self.places.items() for place in places]
        for (first, place), (second, other) in combinations(uses, 2):
            keys = {first, second}
            if place == other and (len(keys) == 1 or "action" in keys or keys <= STRUCTURE):
                raise BadInput(
                    f"{self.path}: the column {self.names[place]!r} is named twice, by "
                    f"data.{first} and by data.{second}. Name another column in one of them."
                )
        observed, following = self.places["observation"], self.places["next_observation"]
        if following and (len(following) != len(observed) or following == observed):
            raise BadInput(
                f"data.next_observation must name {len(observed)} columns of {self.path}: for each "
                "of data.observation, the one with its value a step later."
            )
