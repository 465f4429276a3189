"""Control tasks, from a task file or a log to a reviewed controller in C.

The modules are best read in the order in which a run uses them:

    problem                    how the rest of rltrain reaches a task
    task, kinds, models/       the task file, and the plant that it names
    scenarios                  what happens to the plant in an episode
    actuators, cost            what lies between controller and plant, and what a sample costs
    simulation                 the closed loop, for many episodes at once
    base, pid, lqg             the two base controllers
    controller                 the control law: a base, the network's correction and a limiter
    service, guard             that law on a real plant, with takeover and a check of the readings
    linearisation              linear models from equations, and identification has them from play
    settling, margins, scorer  the trials of a controller, its figures, and whether it passes
    pid_structure, lqg_design  each base from a vector of free numbers, which autotune searches
    apg, environment, training the network's training, with the plant's gradients or without
    selection, verdict, review which controller is kept, and what is said of it
    statement, export          the whole law as text, in C and in ONNX

sysid/ fits a model to a log, for a plant that has no equations.
"""
