"""rltrain -m: a plan, a driver that hands it to Hydra, and a process for each run."""
