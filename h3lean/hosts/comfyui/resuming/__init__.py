"""Carrying on a run that a cancel, an error or a crash has cut short."""
