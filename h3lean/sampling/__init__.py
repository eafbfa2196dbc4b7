"""The block schedule, and the run that steps through it."""
