plant: equations:two_mass
dt: 0.01
duration: 2
states:
  motor_speed: {start: 0}
  twist: {start: 0}
  load_speed: {start: 0}
inputs:
  torque: {min: -2, max: 2, safe: 0, unit: N m}
outputs:
  motor_speed: {noise: 0.02, unit: rad/s}
  load_speed: {setpoint: [-10, 10], measured: false, unit: rad/s}
disturbances:
  load: [-0.5, 0.5]
parameters:
  inertia: 0.02
