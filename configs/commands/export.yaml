policy: latest
to: null
wrappers_applied: false
