# Accuracy on CIFAR-100-C by kind and severity, with no attack.
robustness:
  attacks: {}
  corruptions: {class_path: neurobust.data.CIFAR100C}
