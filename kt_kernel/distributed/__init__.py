"""Several processes on `torch.distributed`: data parallel and expert parallel. Nothing here is public."""
