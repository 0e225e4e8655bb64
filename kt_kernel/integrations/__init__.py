"""Everything that joins us to transformers, PEFT, TRL and DDP."""

import kt_kernel.models  # noqa: F401
