"""Attention kernels behind one interface, and the choice among them."""
