"""Gluon kernels for the H100 and H200. Importing one needs Triton 3.6 or newer."""
