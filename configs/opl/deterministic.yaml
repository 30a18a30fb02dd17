# Stack on both stages to start every image from one stored state (Table 11).
model:
  init_args:
    network:
      init_args: {deterministic: true}
