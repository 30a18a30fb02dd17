# Standard AutoAttack, for deterministic models.
robustness:
  attacks: autoattack
