# PGD with EoT alone: quick, and too kind to a model that masks its gradient. In fit, it runs after each epoch.
robustness:
  attacks: pgd
