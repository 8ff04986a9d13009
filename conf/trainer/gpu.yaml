defaults: [default]
accelerator: gpu  # Refuse to run without a GPU.
precision: bf16-mixed  # Needs an Ampere GPU or newer to be fast; use 16-mixed on older ones.
tf32: true  # For the products that stay in float32.
