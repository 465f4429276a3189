"""The stored transitions and the choice of each batch. Start reading at replay.py."""
