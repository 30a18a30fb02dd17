# Stack on both stages for T = 5 steps in each layer (Table 6).
model:
  init_args:
    network:
      init_args: {steps: 5}
