"""For ms-swift's `--external_plugins`, which takes a path: `python -m kt_kernel.launch.ms_swift_plugin` prints it."""

from kt_kernel.launch._enable import enable, options_from_environment

if __name__ == "__main__":
    print(__file__)
else:
    enable(**options_from_environment())
