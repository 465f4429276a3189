"""Puts scorecards into words: first whether a controller passes, and then which one to use.

Of the controllers that pass, the verdict recommends the simplest whose cost is within WORTHWHILE of
the lowest. Costs are compared episode by episode, as evaluation/paired.py does.
"""

from typing import Any, NamedTuple

import numpy as np

from rltrain.control.scorer import Scorecard, Scorer
from rltrain.control.task import LQG, MARGINS, PID, Task
from rltrain.evaluation.paired import Mean, Paired, Verdict
from rltrain.support.terminal import command

POLICY = "policy"
TITLES = {PID: "PID", LQG: "LQG", POLICY: "policy"}  # The simplest comes first.
WORTHWHILE = 0.03  # A controller must save this share of the cost to be worth more complexity.
DOUBTFUL = 0.1  # Episodes that leave a saving of this share open are too few to call it small.
FEWEST_EPISODES = 5  # Fewer say too little of how the episodes vary.
MOST_EPISODES = 100  # A review compares so many episodes at most, which bounds its memory.
MOST_NAMED = 2

REMEDIES = {
    "unstable": "Check the plant's signs, measure more of its states, or widen its inputs.",
    "out_of_reach": "Move the setpoint, or widen an input.",
    "offset": "Measure each output that has a setpoint, give it an input, or lengthen duration.",
    "beyond_limit": (
        "Narrow the setpoint, the starts or the disturbances, or allow the excess with "
        "require: {beyond_limit: X}."
    ),
    "moves": "Raise that input's move_weight.",
    "use": "Raise that input's price.",
} | dict.fromkeys(MARGINS, "Raise `spread`, the domain randomisation, or require less margin.")
OTHERWISE = "Raise that output's weight, lower `spread`, or relax the requirement."
EXPLORE = "A plant that must first be swung up, or steered far, may need an agent that explores:"


class Advice(NamedTuple):
    name: str  # This is the controller to use.
    text: str


class TaskVerdict(Verdict):
    """Words a comparison with a tuned base so that it cannot contradict the recommendation."""

    def against(self, paired: Paired, baseline: str) -> str:
        if baseline not in (PID, LQG):
            return paired.sentence(baseline)
        name = f"the tuned {TITLES[baseline]}"
        is_small = abs(paired.difference.value) < WORTHWHILE * abs(paired.baseline)
        if paired.episodes < FEWEST_EPISODES:
            return f"There are too few episodes to rank the policy and {name}: {paired.figures()}"
        if is_small:
            return f"The policy is about as good as {name}: {paired.figures()}"
        return paired.sentence(name)

    def reservation(self) -> str:
        return Task.of(self.env).kind.reservation


def stored(scorer: Scorer, cards: dict[str, Scorecard], explores: bool) -> dict[str, Any]:
    """Returns a run's verdict, as its policy file and its summary keep it."""
    task = scorer.task
    costs = {name: card.costs for name, card in cards.items()}
    is_hopeless = all(card.faults for card in cards.values())
    text = judgement(task, POLICY, cards[POLICY], is_hopeless, explores)
    use = POLICY
    if not cards[POLICY].faults:
        use, advice = recommendation(cards, costs)
        text += f" {advice}"
        text += beside_the_log(POLICY, cards[POLICY], scorer.logged_cost) + task.kind.reservation
    return {
        "passes": not cards[POLICY].faults,
        "text": text,
        "use": use,
        "faults": {name: [fault.text for fault in card.faults] for name, card in cards.items()},
        "costs": {name: float(values.mean()) for name, values in costs.items()},
    }


def judgement(task: Task, name: str, card: Scorecard, is_hopeless: bool, explores: bool) -> str:
    """Says whether the controller passes, and otherwise what failed and what to try."""
    if not card.faults:
        return f"The {TITLES[name]} passes: {_virtues(task, card)}.{_plants_limits(card)}"
    text = "No controller was found that passes. " if is_hopeless else ""
    text += failure(name, [fault.text for fault in card.faults]) + _plants_limits(card)
    if is_hopeless:
        remedies = dict.fromkeys(REMEDIES.get(fault.kind, OTHERWISE) for fault in card.faults)
        text += f" {' '.join(remedies)}{task.kind.advice}"
    is_lost = not card.settles and len(task.tracked) <= len(task.inputs)
    if is_hopeless and is_lost and not explores:
        text += f" {EXPLORE}\n{command('rltrain', f'env={task.file}', 'algo=td3')}"
    return text


def failure(name: str, faults: list[str]) -> str:
    return f"The {TITLES.get(name, name)} fails its task: {'; '.join(faults)}."


def recommendation(cards: dict[str, Scorecard], costs: dict[str, np.ndarray]) -> Advice:
    """Says in one sentence which controller to use. At least one of them must pass."""
    passing = [name for name in TITLES if name in cards and not cards[name].faults]
    best = min(passing, key=lambda name: costs[name].mean())
    savings = {}
    for name in passing[: passing.index(best)]:
        saving = Mean.of((costs[name] - costs[best]) / (abs(costs[name].mean()) or 1))
        episodes = len(costs[name])
        if not np.ptp([costs[name], costs[best]], axis=0).any():
            return _use(name, "the network has not improved on it")
        if episodes >= FEWEST_EPISODES:
            assert saving.low is not None and saving.high is not None
            if saving.value < WORTHWHILE and saving.high < DOUBTFUL:
                return _use(name, f"no passing controller is {WORTHWHILE:.0%} better")
            if saving.value >= WORTHWHILE and saving.low > 0:
                savings[name] = f"{saving.value:.0%} below the {TITLES[name]}'s"
                continue
        if episodes >= MOST_EPISODES:
            return _use(name, "no passing controller is clearly better")
        return Advice(
            best,
            f"There were too few episodes ({episodes}) to tell the {TITLES[name]} from the "
            f"{TITLES[best]}, so give rltrain eval more episodes=.",
        )
    if savings:
        return _use(best, f"its cost is {' and '.join(savings.values())}")
    if len(passing) == 1:
        return _use(best, "no other controller passes")
    return _use(best, "it is the simplest that passes, and none costs less")


def beside_the_log(name: str, card: Scorecard, logged_cost: float | None) -> str:
    """Returns a sentence, after a space, on the controller that made the log, if there is one."""
    if not logged_cost:
        return ""
    change = card.costs.mean() / logged_cost - 1
    how = f"{abs(change):.0%} {'below' if change < 0 else 'above'}"
    return f" The {TITLES[name]}'s cost is {how} that of the controller that made the log."


def _use(name: str, reason: str) -> Advice:
    how = "" if name == POLICY else f": export it with policy={name}"
    return Advice(name, f"Use the {TITLES[name]}, since {reason}{how}.")


def _virtues(task: Task, card: Scorecard) -> str:
    virtues = ["it is stable and settles at the corners of the task's ranges"]
    if not task.kind.follows_scenarios:
        virtues = ["it is stable and follows its setpoints in long runs"]
    if any(output.has_limit for output in task.outputs.values()):
        virtues.append("keeps its limits")
    if any(signal.require for signal in task.signals.values()):
        virtues.append("meets each requirement")
    return ", and ".join(virtues)


def _plants_limits(card: Scorecard) -> str:
    if not card.limits:
        return ""
    named = "; ".join(card.limits[:MOST_NAMED])
    if len(card.limits) > MOST_NAMED:
        named += f"; and {len(card.limits) - MOST_NAMED} more"
    return (
        f" No controller could hold the plant with {named}. The plant itself sets that limit, so "
        "the loop only has to be free of oscillation there."
    )
