# Stack on fine-tuning, or on any classifier, to keep a moving average of the weights. It is what gets attacked.
model:
  init_args: {ema_decay: 0.999}
