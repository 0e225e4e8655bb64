"""Frozen weights as PyTorch sees them: one tensor subclass, its sources of values, and the packed cache."""
