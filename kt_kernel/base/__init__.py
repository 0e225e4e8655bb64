"""Plumbing that every other folder may use. Nothing here is public."""
