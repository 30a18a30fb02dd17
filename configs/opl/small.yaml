# Stack on either OPL stage for a model that a CPU trains in minutes. These are not the paper's settings.
model:
  init_args:
    network:
      init_args: {channels: 16}
    learning_rate: 1.0e-3
data:
  init_args: {batch_size: 64}
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
