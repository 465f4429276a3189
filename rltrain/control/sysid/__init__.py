"""`rltrain fit`: a plant's model from a log.

records.py reads it and excitation.py judges it. search.py tries the shapes in structures.py, each
fitted by descent.py to the error of a simulation.py. folder.py writes the result.
"""
