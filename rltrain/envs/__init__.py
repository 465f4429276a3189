"""What is controlled, as a batch of copies. base.py is the interface, and opening.py makes one."""
