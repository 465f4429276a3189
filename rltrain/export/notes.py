"""What whoever deploys a policy must know, for the terminal and for the C header."""

from rltrain.controllers.policy import Policy
from rltrain.controllers.task_policy import TaskPolicy


def usage_notes(policy: Policy, most_entries: int | None = None) -> list[str]:
    """A line for each fact. At most `most_entries` of the constant entries are named."""
    assert policy.usage is not None
    repeat, dt, wrappers = policy.usage
    if dt is None:
        notes = ["dt is not known: call the policy at the rate at which it was trained."]
    else:
        notes = [f"dt = {dt:.7g}: call the policy at this interval, in the plant's unit of time."]
    steps = "step" if repeat == 1 else "steps"
    if isinstance(policy, TaskPolicy):
        return [*notes, *_pid_notes(policy, dt or 1.0)]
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


def _pid_notes(policy: TaskPolicy, dt: float) -> list[str]:
    """Each loop's main gains, in the plant's units."""
    loop, pid = policy.loop, policy.loop.pid
    notes = [f"The observation is {', '.join(loop.observation_names)}."]
    for j, name in enumerate(loop.input_names):
        k = int(abs(pid.kp[:, j]).argmax())
        i, kp, goal = int(abs(pid.estimate[:, k]).argmax()), pid.kp[k, j], loop.sensors + k
        notes.append(
            f"{name} follows {loop.observation_names[goal]} with Kp = "
            f"{kp * policy.actions.radius[j] / loop.width[goal]:.4g}, Ti = "
            f"{dt * kp / pid.ki[k, j]:.4g}, Td = {dt * pid.kd[i, j] / kp / pid.estimate[i, k]:.4g} "
            f"and a setpoint weight of {1 - pid.kw[k, j] / kp:.2g}."
        )
        if not policy.is_pid:
            most = loop.authority[j] * policy.actions.radius[j]
            notes[-1] += f" The network corrects it by {most:.3g} at most."
    return notes
