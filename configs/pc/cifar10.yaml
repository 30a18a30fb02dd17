# The paper's PCnet for CIFAR-10. Give --model.classifier. A longer release ruins clean accuracy.
model:
  class_path: pcdefense.PCnetPurifier
  init_args:
    network:
      class_path: pcdefense.PCnet
      init_args: {hidden: [512, 16], centre: true, training_time: 8.0, release_time: 0.2}
data:
  class_path: neurobust.data.CIFAR10
  init_args: {batch_size: 64, train_images: 5000}
trainer:
  max_epochs: 5
