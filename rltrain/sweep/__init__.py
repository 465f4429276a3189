"""`rltrain -m`: many runs from one command.

Four kinds of process take part, so that a crash or a Ctrl-C in one does not reach the others:

1. The command checks every run (plan.py, names.py, study.py), starts the driver, and follows the
   sweep on the terminal (launch.py).
2. The driver hands the runs to Hydra's launcher (driver.py). In a study, it gets them from Optuna
   (tuner.py, store.py).
3. The launcher calls a job for each run, perhaps on another machine (job.py).
4. The job starts a worker, which trains that one run (worker.py). On this machine, a worker is
   a fork of a process that has done the imports (template.py).

They tell each other what happens through the files of a mailbox (mailbox.py).
"""
