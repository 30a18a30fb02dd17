# The OPL paper's transfer attack (Table 4): 100 steps of PGD on another model, in the paper a ResNet-50.
# Give its checkpoint as --robustness.attacks.transfer.source.
robustness:
  attacks:
    transfer:
      class_path: neurobust.attacks.Transfer
      init_args:
        pgd: {steps: 100, step_size: 0.25, momentum: 0.0}
