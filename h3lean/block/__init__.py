"""The memory schedule of a forward, independent of any host."""
