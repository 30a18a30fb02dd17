# Accuracy on CIFAR-10-C by kind and severity, with no attack.
robustness:
  attacks: {}
  corruptions: {class_path: neurobust.data.CIFAR10C}
