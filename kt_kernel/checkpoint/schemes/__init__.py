"""A reader for each `quant_method` that a checkpoint may declare."""
