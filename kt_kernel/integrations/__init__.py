"""Everything that joins us to transformers, PEFT, TRL and DDP. `_patches` lists the functions that we replace."""
