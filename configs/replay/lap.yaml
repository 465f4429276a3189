# Loss-adjusted prioritised replay, as in TD7.
name: lap
alpha: 0.4
