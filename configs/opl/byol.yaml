# Stack on pretraining for BYOL in place of X-PhiNet (Table 8).
model:
  class_path: opl.BYOLPretrain
  init_args: {projection_dim: 256, slow_momentum: 0.996}
