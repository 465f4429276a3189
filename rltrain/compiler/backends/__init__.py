"""Each backend turns a function into a faster one that has the same effect."""
