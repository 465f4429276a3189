# The gain varies 20-fold over the setpoints.
plant: textbook:ph
output: textbook:ph_out
dt: 0.2
duration: 24
states: {excess: {start: 0}}
inputs:
  base: {min: 0, max: 100, start: 50, delay: 0.4, unit: "%"}
outputs:
  pH: {setpoint: [7, 9.4], noise: 0.01}
disturbances:
  acid: [-0.0005, 0.0005]
