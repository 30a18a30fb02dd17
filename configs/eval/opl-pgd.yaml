# The OPL paper's PGD (Table 3): 5 restarts and EoT 5, at 10, 20, 50 and 100 steps. Stack eval/l2 for its other row.
robustness:
  attacks: opl-pgd
