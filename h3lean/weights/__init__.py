"""A host's linear layers as the engine borrows them: formats, unmerged LoRAs and slices by head."""
