# Stack on baseline/adversarial-cifar10 for a control that a CPU trains in minutes: a quarter of the width, and one
# attack step from a random start (Wong et al.).
model:
  init_args:
    network:
      init_args: {channels: 16}
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    augmentation: {shift: 0}
    adversary: {steps: 1, step_size: 1.25}
data:
  init_args: {batch_size: 64}
trainer:
  max_epochs: 6
robustness:
  images: 200
