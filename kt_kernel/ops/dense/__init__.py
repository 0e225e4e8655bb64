"""The layers around the experts, as `torch.library` ops on the CPU."""
