# A task to start from. The inputs' bounds are the widest that the log shows, and the setpoints lie
# within what it covers. Put in the real bounds, and add each input's rate and safe value.
plant: .
duration: 300.0
inputs:
  valve:
    min: 30.1095
    max: 67.4029
outputs:
  temp:
    setpoint:
    - 62.0101
    - 95.6474
