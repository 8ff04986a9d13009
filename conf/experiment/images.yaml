# @package _global_
# Classify images: data.path=FOLDER, or scikit-learn's digits. Needs pip install ".[images]".
defaults:
  - override /model: resnet
  - override /data: images
name: images  # The run's name.
