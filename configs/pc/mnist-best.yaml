# Our strongest purifier for MNIST: a mixture, fitted by EM on all the training images. Give --model.classifier.
model:
  class_path: pcdefense.PCnetPurifier
  init_args:
    network: {class_path: pcdefense.Mixture}
data:
  class_path: neurobust.data.MNIST
  init_args: {batch_size: 500}
trainer:
  max_epochs: 1
