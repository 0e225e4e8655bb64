"""A run of `kt-moe train`: its folder, its trainer and its checkpoints."""
