"""The only code that imports diffusers."""
