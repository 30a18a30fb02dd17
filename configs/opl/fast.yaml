# Stack last on either OPL stage. The gradient through AKOrN's early steps is noise, so this leaves it out, and uses Muon.
# The network is the paper's; the way it is trained is not. The learning rate was chosen for fine-tuning.
model:
  init_args:
    network:
      init_args: {gradient_steps: 1}
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: cosine
data:
  init_args: {batch_size: 64}
trainer:
  gradient_clip_val: 1.0
