"""ComfyUI's text encoder, run by the engine."""
