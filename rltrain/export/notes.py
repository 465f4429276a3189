"""What whoever deploys a policy must know, for the terminal and for the C header."""

from rltrain.controllers.policy import Policy


def usage_notes(policy: Policy, most_entries: int | None = None) -> list[str]:
    """A line for each fact. At most `most_entries` of the constant entries are named."""
    assert policy.usage is not None
    repeat, dt, wrappers = policy.usage
    if dt is None:
        notes = ["dt is not known: call the policy at the rate at which it was trained."]
    else:
        notes = [f"dt = {dt:.7g}: call the policy at this interval, in the plant's unit of time."]
    steps = "step" if repeat == 1 else "steps"
    notes.append(f"action_repeat = {repeat}: hold each action for {repeat} {steps} of the plant.")
    if parts := policy.actions.part_names():
        notes.append(f"The action is flat, in this order: {', '.join(parts)}.")
    if wrappers:
        notes.append(f"Not included, so apply them yourself: the wrappers {', '.join(wrappers)}.")
    if entries := list(policy.constant_entries().items()):
        named = entries[:most_entries]
        notes.append("These never varied in training, so the policy has learnt no other value:")
        notes += [f"  {name} = {value:.7g}" for name, value in named]
        if len(named) < len(entries):
            notes.append(f"  and {len(entries) - len(named):,} more, which the export lists")
    return notes
