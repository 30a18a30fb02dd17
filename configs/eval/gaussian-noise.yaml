# Accuracy under Gaussian noise, with no attack (the OPL paper's Figure 3).
robustness:
  attacks: {}
  noise_sweep: [0.0, 0.02, 0.04, 0.06, 0.08, 0.1]
