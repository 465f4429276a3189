"""Writers turn steps into rows, the buffer stores them, and a sampler picks them."""
