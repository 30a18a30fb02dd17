# Stack on both stages for oscillators of N = 4 dimensions (Tables 6 and 11).
model:
  init_args:
    network:
      init_args: {oscillator_dim: 4}
