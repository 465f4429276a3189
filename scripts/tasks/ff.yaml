plant: textbook:exchanger
output: textbook:exchanger_out
dt: 2
duration: 240
states: {a: {start: 40}, b: {start: 40}, c: {start: 0}}
inputs:
  valve: {min: 0, max: 100, start: 50, delay: 6, unit: "%"}
outputs:
  outlet: {setpoint: [59, 61], noise: 0.02, unit: °C}
disturbances:
  inlet: {range: [-10, 10], measured: true, noise: 0.02}
