"""The VAE nodes and the barrier."""
