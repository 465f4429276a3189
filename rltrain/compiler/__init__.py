"""Makes a function of tensors fast. This package knows nothing of RL.

An update calls the same operators on the same shapes every time, so it is traced once, and the
compiled graph then runs in its place:

    capture.py   is the way in, and checks the compiled graph against the eager function
    trace.py     runs the function once, and records its operators as a program
    program.py   defines a program, which is plain data, and the passes over one
    backends/    run a program: through torch, as a CUDA graph, or as machine code

scalar/ is a second front end, for plain arithmetic on single numbers.
"""
