# A ResNet-18 trained on 10-step PGD at Linf 8/255 (Madry et al.): the control that any defence must beat.
# Robust accuracy peaks before training ends, so best.ckpt is chosen by PGD on the held-out images.
model:
  class_path: neurobust.Classifier
  init_args:
    network:
      class_path: neurobust.networks.ResNet
      init_args: {depth: 18, small_stem: true}
    optimizer: sgd
    learning_rate: 0.1
    weight_decay: 5.0e-4
    schedule: cosine
    augmentation: {shift: 4, flip: true}
    adversary: {norm: linf, eps: 8/255, steps: 10}
data:
  class_path: neurobust.data.CIFAR10
  init_args: {batch_size: 128}
trainer:
  max_epochs: 100
robustness:
  attacks: pgd
  images: 1000
monitor: val/robust_accuracy
