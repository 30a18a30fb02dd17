# Fine-tuning at the OPL paper's settings, on CIFAR-100. Give --model.pretrained; without it, this is AKOrN alone.
model:
  class_path: opl.AKOrNClassifier
  init_args:
    network: {class_path: opl.AKOrN}
data:
  class_path: neurobust.data.CIFAR100
  init_args: {batch_size: 512}
trainer:
  max_epochs: 400
