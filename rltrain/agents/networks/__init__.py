"""The networks that algorithms share, and an optimiser that suits a recording."""
