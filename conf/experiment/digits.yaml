# @package _global_
# experiment=images, under the name of its default data.
defaults: [images]
name: digits  # The run's name.
