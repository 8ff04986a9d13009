"""Explains to the user each cause of a difference between two runs, and how to fix it."""

from trainer_app.verify.trace import Cause, Trace

_SEEDING_FIX = (
    "Draw from torch, numpy.random or random, which are seeded, and keep no generator of your own."
)
# By `Cause.kind`. A pair of braces stands for `Cause.where`.
_EXPLANATIONS = {
    "batch_norm": (
        "BatchNorm{} normalizes over a microbatch, whose size depends on the layout.\n"
        "Use GroupNorm or LayerNorm; or on GPUs, trainer.sync_batchnorm=true with no accumulation."
    ),
    "dropout": (
        "dropout{} draws other masks on another layout. "
        "Such runs are equally good, but not equal.\n"
        "Set its rate to 0 to verify the rest."
    ),
    "random_step": (
        "training_step draws random numbers, "
        "which are seeded by microbatch and so differ between layouts.\n"
        "Draw them in the data set's __getitem__, where they follow the sample."
    ),
    "random_collate": (
        "the collate function draws random numbers, "
        "which depend on how a step is cut into microbatches.\n"
        "Draw them in the data set's __getitem__, where they follow the sample."
    ),
    "summed": (
        "a summed loss: it grows with the number of samples in a microbatch.\n"
        'Return the mean over the batch from training_step, as with reduction="mean".'
    ),
    "token_mean": (
        "a token mean without its weight: "
        "the loss is a mean over a count that varies between samples.\n"
        'Return {{"loss": mean, "weight": count}} from training_step.'
    ),
    "mixing": (
        "a loss that mixes samples: "
        "one sample's loss depends on the others in its microbatch, as in a contrastive\n"
        "loss, a statistic of the batch or unmasked padding. "
        "Remove that, or keep the microbatch the same size."
    ),
    "unseeded_step": "randomness outside our seeds, in the training step{}.\n" + _SEEDING_FIX,
    "unseeded_data": "randomness outside our seeds, in the data{}.\n" + _SEEDING_FIX,
    "unseeded_start": "randomness outside our seeds, in the initial weights.\n" + _SEEDING_FIX,
    "moving_state": (
        "the loss depends on state that changes with every microbatch{}.\n"
        "Change it once a step, in on_train_batch_end, or derive it from self.global_step."
    ),
    "moving_buffer": (
        "a buffer{} follows the microbatches that its own rank sees.\n"
        "Update it once a step, from values that are reduced over the ranks."
    ),
    "unsaved_state": (
        "state that is kept outside the checkpoint{}.\n"
        "Hold it in an attribute as plain data, "
        "or keep it with on_save_checkpoint and on_load_checkpoint."
    ),
    "own_order": (
        "the iterable{} shards itself, so its order depends on the ranks and the workers.\n"
        "Have it yield every sample on every rank, or use a map-style data set."
    ),
    "order": (
        "the data{} has another length or order on this layout.\n"
        "Give every rank the whole data set and a sampler that ignores the ranks: "
        "sharing it out is done for you."
    ),
    "rate": (
        "the learning rate depends on the layout.\n"
        "Do not scale it by the ranks: the global batch is the same."
    ),
    "manual": (
        "manual optimization gets no weighting by tokens, and its loss is not examined.\n"
        "Return a plain mean."
    ),
    "own_iter": (
        "the loader's own __iter__{} sees only its rank's microbatches, whose number and size "
        "depend on the layout.\n"
        "Have it treat each sample by itself, or keep its batches with data.rebatch=false."
    ),
    "data_by_rank": (
        "the data{} makes other batches from the same samples on another rank.\n"
        "Look for code in it that reads the rank, or that keeps state from one batch to the next."
    ),
    "whole_batches": (
        "a step takes ranks × accumulation of the loader's batches, so its size follows the layout."
    ),
    "stock_data": (
        "the loader gives other batches here than it does by itself.\n"
        "Look for what the plan says is replaced in it, and for a hook that changes the data or "
        "the sampler while an epoch runs."
    ),
    "stock_counters": (
        "code that counts batches, since the two agree without accumulation. Here, batch_idx and "
        "the loader's length count steps, and trainer.accumulate_grad_batches reads as 1.\n"
        "Use self.global_step and trainer.estimated_stepping_batches, which are the same in both."
    ),
    "stock_unknown": (
        "a hook or a callback that does something else here, on the same batches.\n"
        "See what the plan of command=train names, which docs/lightning.md explains. Also look "
        "for code that reads the Trainer's strategy, its loops or torch.distributed."
    ),
    "unknown": (
        "none that the experiments know.\n"
        "Look for code that reads the rank, the world size or the size of a microbatch. "
        "If it may be rounding, try trainer.precision=64-true."
    ),
}
# The causes that are gone once every layout has the same microbatches.
_CURED_BY_FIXED_MICROBATCHES = (
    "batch_norm",
    "dropout",
    "random_step",
    "random_collate",
    "mixing",
    "moving_buffer",
    "whole_batches",
    "unknown",
)


def on_fixed_microbatches(causes: list[Cause], layout: Trace) -> str:
    """Returns the advice to set data.microbatches_per_step, or an empty text if it is no help."""
    if layout.is_fixed or layout.is_manual:
        return ""
    if not any(cause.kind in _CURED_BY_FIXED_MICROBATCHES for cause in causes):
        return ""
    return (
        f"Set data.microbatches_per_step={layout.microbatches}, as this layout has, or to the most "
        "ranks that you will use: every layout then has the same microbatches, with the same "
        "random numbers and buffers."
    )


def explain(cause: Cause) -> str:
    """Returns the cause in words, with its fix on the last line."""
    where = ""
    if cause.where:
        where = f" ({cause.where})"
    return _EXPLANATIONS[cause.kind].format(where)
