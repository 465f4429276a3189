"""The numbers of a table: its observations, actions and rewards, with NaN where one is missing."""

from collections.abc import Callable

import numpy as np

from rltrain.logs.base import as_float32
from rltrain.logs.columns import Columns
from rltrain.logs.values import Column, DecimalMarks, readings
from rltrain.support.errors import BadInput


class Measurements:
    def __init__(
        self,
        columns: Columns,
        read: Callable[[int], Column],
        numbers: np.ndarray,
        missing: list[float | str],
    ) -> None:
        """`numbers` are those of the rows that `read` gives."""
        self.columns, self.read, self.missing = columns, read, missing
        self.marks = DecimalMarks(columns.path, columns.separator)
        self.ranges: dict[int, str] = {}
        self.counts = np.zeros(len(numbers), np.int32)  # of the needed cells that a row has
        keys = "observation", "action", "reward"
        obs, action, reward = (self._matrix(columns.places[key], key) for key in keys)
        variables = {name: self._needed(place) for name, place in columns.variables.items()}
        successors = [self._values(place) for place in columns.successors]
        self.marks.refuse_doubt()

        is_complete = self.counts == sum(x.shape[1] for x in (obs, action, reward)) + len(variables)
        if not is_complete.any():
            raise self._no_whole_row()
        # Units stand above the rows. Below them may be a footer, or a row that was cut short.
        end = np.flatnonzero(is_complete)[-1] + 1
        if end < len(numbers) - 1 and np.isfinite(obs[end]).all():  # where the last action led
            end += 1
        self.span = span = slice(np.argmax(self.counts > 0), end)
        self.numbers, self.is_complete = numbers[span], is_complete[span]
        self.obs, self.action, self.logged_reward = obs[span], action[span], reward[span]
        self.variables = {name: values[span] for name, values in variables.items()}
        self.following = as_float32(successors).T[span] if successors else None

    def _matrix(self, places: list[int], key: str) -> np.ndarray:
        matrix = np.empty((len(places), len(self.counts)), np.float32)
        for row, place in zip(matrix, places, strict=True):
            row[:] = self._needed(place, may_be_wild=key == "reward")
        return matrix.T

    def _needed(self, place: int, may_be_wild: bool = False) -> np.ndarray:
        values = self._values(place, may_be_wild)
        self.counts += ~np.isnan(values)
        return values

    def _values(self, place: int, may_be_wild: bool = False) -> np.ndarray:
        values = readings(self.read(place), self.missing, self.marks, may_be_wild)
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        self.ranges[place] = f"{low:.4g} to {high:.4g}"
        return values

    def _no_whole_row(self) -> BadInput:
        places = list(self.ranges)
        unread = {p: np.isnan(self._values(p, may_be_wild=True)) for p in places}
        worst = max(places, key=lambda place: unread[place].sum())
        return self.read(worst).fault(
            int(np.argmax(unread[worst])),
            "and no row has a number in every column that is used. Name other columns, or "
            "resample the log so that each row is whole.",
        )

    def reward(self, acted: np.ndarray, has_next: np.ndarray) -> np.ndarray:
        if not (formula := self.columns.formula):
            return np.where(acted, self.logged_reward[:, 0], 0)
        reward = np.where(acted, as_float32(formula.evaluate(self.variables, has_next)), 0)
        if not (is_fine := np.isfinite(reward)).all():
            index = np.argmin(is_fine)
            raise BadInput(
                f"{self.columns.path}, row {self.numbers[index]}: data.reward={formula.text} is "
                f"{reward[index]} there. Change the formula so that it is finite in every row."
            )
        return reward
