# Stack on pretraining for SimSiam in place of X-PhiNet (Table 8).
model:
  class_path: opl.SimSiamPretrain
