"""What a controller sees and sets, as flat rows of numbers, be it known from a plant or a log."""
