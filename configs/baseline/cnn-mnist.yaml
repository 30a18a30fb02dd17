# The PCnet paper's CNN for MNIST.
model:
  class_path: neurobust.Classifier
  init_args:
    network: {class_path: neurobust.networks.CNN}
    optimizer: sgd
data:
  class_path: neurobust.data.MNIST
  init_args: {batch_size: 64}
trainer:
  max_epochs: 5
