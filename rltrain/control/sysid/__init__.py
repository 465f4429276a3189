"""System identification for `rltrain fit`: from a log to a model of the plant.

data.py reads the log as experiments. search.py tries the model structures of structures.py, each
of which optimiser.py fits to the error of a free run (simulation.py). fit.py leads the whole
procedure, and results.py writes the model's folder. The model's equations are in models/fitted.py.
"""
