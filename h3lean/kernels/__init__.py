"""One operation a file: a Triton kernel, its launcher and its torch twin."""
