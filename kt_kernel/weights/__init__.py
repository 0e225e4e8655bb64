"""Frozen weights as PyTorch sees them."""
