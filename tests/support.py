"""What several test files share."""

from dataclasses import replace

import torch

from h3lean.bench import synthetic
from h3lean.compare import relative_error
from h3lean.geometry import Clip

DEVICE = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
CLIP = Clip(192, 160, 22)  # with 40 text tokens, 324: two whole tiles and a ragged one
TEXT_TOKENS = 40
CUT = {"heads_per_group": 2, "chunk_tokens": 128}


def miniature(weights="bf16", **changes):
    return synthetic.checkpoint(replace(synthetic.MINIATURE, weights=weights, **changes), DEVICE)


def error(actual, expected):
    """The worse of the streams' relative errors."""
    if torch.is_tensor(actual):
        return relative_error(actual, expected)
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))


def identical(actual, expected):
    return all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))


def frames_of(path):
    import av

    with av.open(str(path)) as container:
        return torch.stack([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)])


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def attention_reference(q, k, v):
    """From `[tokens, heads, head_dim]`, in float64."""
    q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
    return ((q @ k.transpose(1, 2) * q.shape[2] ** -0.5).softmax(2) @ v).transpose(0, 1).flatten(1)
