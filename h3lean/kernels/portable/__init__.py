"""Plain Triton kernels, each with its launcher and its torch twin."""
