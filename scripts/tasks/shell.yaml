plant: fractionator:SHELL
dt: 4
duration: 600
inputs:
  top_draw: {min: -0.5, max: 0.5, rate: 0.05}
  side_draw: {min: -0.5, max: 0.5, rate: 0.05}
  bottom_duty: {min: -0.5, max: 0.5, rate: 0.05}
outputs:
  top: {setpoint: [-0.2, 0.2], noise: 0.005}
  side: {setpoint: [-0.2, 0.2], noise: 0.005}
  bottom: {setpoint: [-0.2, 0.2], noise: 0.005}
disturbances:
  reflux_duty: [-0.3, 0.3]
