"""The text encoder, Qwen3-VL, on tensor cores."""
