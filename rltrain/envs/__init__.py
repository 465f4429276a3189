"""The environments that a run steps. base.py has their interface, and open.py opens them."""
