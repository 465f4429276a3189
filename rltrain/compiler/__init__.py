"""Makes a function of tensors fast. It knows nothing of RL.

An update calls the same operators on the same shapes every time, so it is run once and recorded:

    trace.py -> program.py -> passes.py -> backends/
    records     plain data    rewrite it   run it

capture.py is the way in. It also checks the result against the function itself.

scalar/ is a second front end, for plain arithmetic on single numbers.
"""
