"""LoRA adapters on packed experts: PEFT's layer, what a config targets, and the saved files."""
