plant: equations:reactor
dt: 0.2
duration: 26
states:
  concentration: {start: [0.8, 0.9]}
  temperature: {start: [323, 325]}
inputs:
  coolant: {min: 290, max: 310, safe: 295, unit: K}
outputs:
  concentration: {setpoint: [0.86, 0.89], noise: 0.0003, unit: mol/l}
  temperature: {min: 321, max: 327, noise: 0.05, unit: K}
disturbances:
  feed: [349, 351]
