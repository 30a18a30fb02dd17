# Stack on opl/finetune-cifar10 for a run of a few epochs, which the paper's heavy augmentation only slows.
model:
  init_args:
    schedule: cosine
    augmentation: {min_crop_area: 1.0, jitter_probability: 0.0, augmix: false}
