defaults: [default]
accelerator: cpu  # Use the CPU even where there is a GPU.
