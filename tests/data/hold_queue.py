"""A pack whose node keeps the queue waiting for as long as a file exists."""

import time
from pathlib import Path


class HoldQueue:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "run", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"file": ("STRING",)}}

    def run(self, file):
        while Path(file).exists():
            time.sleep(0.05)
        return ()


NODE_CLASS_MAPPINGS = {"HoldQueue": HoldQueue}
