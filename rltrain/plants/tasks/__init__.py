"""A control task around its plant's model: scenarios, actuators, sensors and the cost.

process.py puts them together, and adapters.py shows that to the rest of rltrain as Gymnasium does.
"""
