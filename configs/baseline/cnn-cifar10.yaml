# The PCnet paper's CNN for CIFAR-10.
model:
  class_path: neurobust.Classifier
  init_args:
    network:
      class_path: neurobust.networks.CNN
      init_args: {channels: [32, 64], kernel_size: 3, hidden: [512], centre: true}
data:
  class_path: neurobust.data.CIFAR10
trainer:
  max_epochs: 10
