import re

from helpers import ROOT

from rltrain.config.compare import CHANGEABLE, differences
from rltrain.config.fields import keys
from rltrain.config.schema import Settings

TABLE = (ROOT / "docs/configuration.md").read_text().partition("## Keys")[2]


def listed(row):
    return re.findall(r"`([\w.]+)`", " ".join(re.findall(row, TABLE, re.M)))


def test_the_manual_lists_exactly_the_schemas_keys():
    assert sorted(listed(r"^\|([^|]*)\|")) == sorted(dict(keys(Settings)))


def test_the_manual_marks_exactly_the_keys_that_may_change_on_resume():
    marked = listed(r"^\|([^|]*)\|[^|]*\| \*")
    assert set(marked) == set(CHANGEABLE) - {"out", "jobs"}  # `resume` takes neither


def test_a_name_covers_its_parts_and_not_its_namesakes():
    old = {"env": {"kwargs": {"g": 1}}, "noise": {"sigma": 1, "sigma_2": 1}}
    new = {"env": {"kwargs": {"g": 2}}, "noise": {"sigma": 2, "sigma_2": 2}}
    assert differences(old, new, ("env.kwargs", "noise.sigma")) == ["noise.sigma_2: 1 -> 2"]


def test_options_that_share_a_key_give_it_one_resume_rule():
    rules = {(key, field.metadata["resume"]) for key, field in keys(Settings)}
    assert len(rules) == len(dict(rules))
