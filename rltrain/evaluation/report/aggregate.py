"""One figure for each setting over all environments, from scores that references normalise."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from rltrain.config import config_file, yaml_checks
from rltrain.evaluation.report.comparison import Comparison
from rltrain.evaluation.report.statistics import Estimate, aggregates
from rltrain.support.errors import BadInput

FORM = "a line such as `Pendulum-v1: [-1200, -150]`, with the scores that count as 0 and as 1"
Aggregates = dict[str, dict[str, Estimate]]  # by the setting, and then by the statistic


def normalised(comparisons: Sequence[Comparison], file: Path) -> Aggregates:
    """Of the settings that have a score in every environment."""
    references, tables = _read(file), []
    for comparison in comparisons:
        try:
            zero, one = np.array(references[comparison.environment], float)
        except (LookupError, TypeError, ValueError):
            zero = one = np.nan
        if not 0 < abs(one - zero) < np.inf:
            raise BadInput(f"For {comparison.environment}, {file} needs {FORM}.")
        groups = (standing.group for standing in comparison.standings if standing.score)
        tables.append({group.label: (group.scores - zero) / (one - zero) for group in groups})
    shared = [label for label in tables[0] if all(label in table for table in tables)]
    return {label: aggregates([table[label] for table in tables]) for label in shared}


def _read(file: Path) -> dict[str, list[float]]:
    try:
        text = yaml_checks.read(file)
        yaml_checks.refuse_traps(text, file)
        return config_file.parse(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise BadInput(f"{file} cannot be read ({error}). Each environment needs {FORM}.") from None
