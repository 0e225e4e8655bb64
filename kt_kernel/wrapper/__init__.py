"""`KTMoEWrapper` and its parts. `kt_kernel.experts` exports it."""
