"""The model nodes."""
