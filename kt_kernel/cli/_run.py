"""`kt-moe run`: another program, unchanged, with our experts in every MoE model that it or its children load."""

import argparse
import os
from typing import NoReturn

from kt_kernel.config import LoadOptions
from kt_kernel.launch._enable import environment


def run(options: argparse.Namespace) -> NoReturn:
    """Becomes the program, so that its signals, terminal and exit status are its own."""
    command = vars(options).pop("program")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("name the program to run, as in: kt-moe run llamafactory-cli train config.yaml")
    LoadOptions(**vars(options))  # The program might run for minutes before it loads a model.
    try:
        os.execvpe(command[0], command, environment(vars(options)))
    except OSError as error:
        raise OSError(error.errno, error.strerror, command[0]) from None
