"""Latents and conditioning on disk."""
