# AutoAttack-rand with EoT 20: the OPL paper's protocol. The report gives its logged and its re-scored figure.
robustness:
  attacks: autoattack-rand
