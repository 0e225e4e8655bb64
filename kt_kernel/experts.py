"""Where programs written for kt-kernel import the layer from."""

from kt_kernel.wrapper._wrapper import KTMoEWrapper

__all__ = ["KTMoEWrapper"]
