"""The models and data sets that ship: ordinary Lightning code, for use as it is or to copy.

Each recipe is a package: `gpt`, `images`, `finetune` and `supervised`. What several of them use is
in `common`. The modules beside those packages only re-export names. Saved configs name classes by
these paths, and a resume refuses a `_target_` that has changed, so the paths must stay.
"""
