# The OPL paper's ResNet-50 control, trained as its AKOrN is (Table 5). It takes --model.pretrained.
model:
  class_path: opl.ResNetClassifier
  init_args:
    network: {class_path: neurobust.networks.ResNet}
data:
  class_path: neurobust.data.CIFAR10
  init_args: {batch_size: 512}
trainer:
  max_epochs: 400
