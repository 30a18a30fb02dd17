# The PCnet paper's FCnet for CIFAR-10.
model:
  class_path: neurobust.Classifier
  init_args:
    network:
      class_path: neurobust.networks.FCnet
      init_args: {hidden: [512], centre: true}
data:
  class_path: neurobust.data.CIFAR10
trainer:
  max_epochs: 10
