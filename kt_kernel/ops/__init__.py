"""The packed weights, and the layer as PyTorch ops. Nothing here is public."""
