to: null
