# Pictures of an AKOrN's phases, energy and divergence. Stack it on any suite or fit; --robustness.attacks {} skips the audit.
trainer:
  callbacks+: [{class_path: opl.DynamicsPictures}]
