# Stack on any suite to attack an AKOrN's mean softmax over 8 draws, as the OPL authors' code does.
model:
  init_args:
    network:
      init_args: {draws: 8}
