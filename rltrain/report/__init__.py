"""Statistics, plots and a page over finished runs."""
