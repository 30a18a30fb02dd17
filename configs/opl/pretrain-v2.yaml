# The first stage of opl-cifar10-v2: X-PhiNet with repulsion, by the fast recipe. These are not the paper's settings.
model:
  class_path: opl.XPhiNetPretrain
  init_args:
    network:
      class_path: opl.AKOrN
      init_args: {channels: 32, gradient_steps: 1, coupling_gain: 0.3}
    projection_dim: 512
    orientation_ratio: 4.0
    repulsion_ratio: 8.0
    slow_momentum: 0.95
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: cosine
    augmentation: {min_crop_area: 0.5, flip: true, jitter_probability: 0.8, greyscale_probability: 0.2}
data:
  class_path: neurobust.data.CIFAR10
  init_args: {batch_size: 64}
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
