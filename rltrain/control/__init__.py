"""Control tasks, from a task file or a log to a reviewed controller in C.

The modules are best read in the order in which a run uses them:

    problem                    how the rest of rltrain reaches a task
    task, kinds, models/       the task file, and the plant that it names
    scenarios                  what happens to the plant in an episode
    actuators, cost            what lies between controller and plant, and what a sample costs
    simulation                 the closed loop, for many episodes at once
    pid, controller            the control law
    pid_structure, autotune    the PID's pairing and its tuning
    apg, environment, training the network's training, with the plant's gradients or without
    settling, margins, review  the tests of the finished controller
    export                     the controller in C and ONNX

sysid/ fits a model to a log, for a plant that has no equations.
"""
