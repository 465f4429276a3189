"""Composes the YAML files and the command line with Hydra. Start reading at composer.py."""
