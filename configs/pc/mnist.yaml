# The paper's PCnet for MNIST. Give --model.classifier.
model:
  class_path: pcdefense.PCnetPurifier
  init_args:
    network: {class_path: pcdefense.PCnet}
data:
  class_path: neurobust.data.MNIST
  init_args: {batch_size: 64, train_images: 6000}
trainer:
  max_epochs: 5
