policy: latest
to: null
