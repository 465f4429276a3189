policy: latest
to: null
wrappers_applied: false
allow_failing: false
