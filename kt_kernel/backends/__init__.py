"""A layer whose inputs live on any device, and some of whose experts run there. Nothing here is public."""
