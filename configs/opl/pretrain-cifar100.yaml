# X-PhiNet pretraining of AKOrN at the OPL paper's settings, on CIFAR-100.
model:
  class_path: opl.XPhiNetPretrain
  init_args:
    network: {class_path: opl.AKOrN}
    orientation_ratio: 0.1
data:
  class_path: neurobust.data.CIFAR100
  init_args: {batch_size: 512}
trainer:
  max_epochs: 400
