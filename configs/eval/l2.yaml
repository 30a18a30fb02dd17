# Stack on any suite for the L2 norm, at the data's usual budget: 0.5, or 1.5 on MNIST.
robustness:
  norm: l2
