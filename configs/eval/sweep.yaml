# Curves over the Linf budget and the number of steps, at CIFAR's scale. Stack it on any suite.
robustness:
  eps_sweep: [0, 2/255, 4/255, 16/255]
  steps_sweep: [1, 10, 20, 50, 100]
