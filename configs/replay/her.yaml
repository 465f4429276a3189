# Hindsight experience replay (Andrychowicz et al., 2017), "future" strategy.
name: her
goals: 4
