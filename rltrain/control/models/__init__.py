"""The forms in which an engineer may have a plant. Each one implements `Model` of base.py."""
