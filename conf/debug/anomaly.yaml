# @package _global_
defaults: [default]
trainer:
  detect_anomaly: true  # Name the operation whose gradient is NaN.
