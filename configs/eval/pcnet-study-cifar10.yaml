# In place of eval/pcnet-study for CIFAR-10: budgets at its scale, and one random target for each of more images.
robustness:
  attacks: {}
trainer:
  callbacks+:
    - class_path: pcdefense.Study
      init_args:
        right_images: 1500
        targets: 1
        steps: 60
        learning_rate: 0.01
        constant: 1.0
        norm: linf
        eps: 2/255
        adaptive_images: 100
        adaptive_linf: 8/255
        adaptive_l2: 0.5
        noise: 0.03
