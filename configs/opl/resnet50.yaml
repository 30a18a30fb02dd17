# Stack on pretraining for a ResNet-50 in place of the AKOrN (Table 5). baseline/resnet50-cifar10 fine-tunes it.
model:
  init_args:
    network: {class_path: neurobust.networks.ResNet}
