"""System identification for `rltrain fit`: from a log to a model of the plant.

data.py reads the log as experiments, fit.py leads the procedure, and results.py writes the model's
folder. The model's equations are in models/fitted.py. There are two ways to a model:

- Transfer functions (transfer.py) are fitted by their prediction errors (prediction.py). linear.py
  chooses their factors and draws their rivals, which give the intervals of figures.py and the
  models of ensemble.py.
- A general state-space model may have a network. search.py tries the shapes of structures.py, each
  of which optimiser.py fits to the error of a free run (simulation.py).

logged_pid.py finds the controller that made the log.
"""
