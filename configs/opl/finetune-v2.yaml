# The second stage of opl-cifar10-v2. Give --model.pretrained a checkpoint of opl/pretrain-v2.
# The gains make the oscillators strongly chaotic, and the noise stands in for heavier augmentation. These are not
# the paper's settings.
model:
  class_path: opl.AKOrNClassifier
  init_args:
    network:
      class_path: opl.AKOrN
      init_args: {channels: 32, gradient_steps: 1, coupling_gain: 1.6, drive_gain: 3.5}
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: cosine
    augmentation: {min_crop_area: 1.0, shift: 2, flip: true, jitter_probability: 0.0, augmix: false, noise: 0.04}
data:
  class_path: neurobust.data.CIFAR10
  init_args: {batch_size: 64}
trainer:
  max_epochs: 16
  gradient_clip_val: 1.0
