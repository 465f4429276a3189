"""The replay buffer: steps become transitions, which are stored and then sampled in batches.

transitions.py defines the records. A writer in n_step.py turns steps into transitions, buffer.py
stores them, and a sampler in samplers.py picks each batch. frames.py is the store for pictures,
and her.py gives hindsight experience replay its goals.
"""
