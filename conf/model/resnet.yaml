# An image classifier without BatchNorm or dropout. Its classes follow from the data.
_target_: trainer_app.recipes.classifier.ImageClassifier  # The LightningModule.
widths: [32, 64]  # Channels of each stage. Each stage after the first halves the resolution.
blocks: 1  # Residual blocks per stage.
label_smoothing: 0.1  # The share of each target that is spread over all classes.
lr: 5e-3  # AdamW's peak learning rate. It decays to a tenth along a cosine.
weight_decay: 0.05  # For every parameter.
warmup_steps: null  # Steps over which the learning rate rises. null: 10% of the run.
