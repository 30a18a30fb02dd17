# Probes the model, then spends its budget on the attacks that can work.
robustness:
  attacks: audit
