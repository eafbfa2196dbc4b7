"""The nodes that keep latents and conditioning on disk."""
