"""`kt-moe train`: fine-tunes a model."""

from argparse import Namespace

from kt_kernel.train._preparation import run_training


def run(options: Namespace) -> int:
    return run_training(**vars(options))
