"""Readers of checkpoints, with no model in sight: they need no transformers. Nothing here is public."""
