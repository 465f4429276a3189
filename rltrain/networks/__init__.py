"""Actors, critics and the observation normaliser."""
