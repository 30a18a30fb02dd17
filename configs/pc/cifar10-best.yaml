# Our best purifier for CIFAR-10: convolutional sparse coding. It is not robust. It needs --model.classifier.
model:
  class_path: pcdefense.PCnetPurifier
  init_args:
    network: {class_path: pcdefense.SparseCoder}
data:
  class_path: neurobust.data.CIFAR10
  init_args: {train_images: 5000}
trainer:
  max_epochs: 1
