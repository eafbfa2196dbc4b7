"""Decoding: batched tiles, fused blocks, recovery, and frames that leave the GPU as they are finished."""
