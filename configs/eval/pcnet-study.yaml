# The PCnet paper's study of a purifier, at its settings for MNIST. Change one with --trainer.callbacks.NAME.
# It has its own adaptive attacks. Add -c eval/audit for the whole audit as well.
robustness:
  attacks: {}
trainer:
  callbacks+: [{class_path: pcdefense.Study}]
