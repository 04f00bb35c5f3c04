# @package _global_
# Messages to an online shop, in six classes. A language model wrote and labelled them for this project.
data:
  path: ${bundled:data/demo.csv}
  validation_fraction: 0.2
train:
  epochs: 10
  batch_size: 16
