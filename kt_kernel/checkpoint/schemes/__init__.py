"""The readers of the `quant_method`s that a checkpoint may declare."""
