import pytest
import torch

from h3lean import UnsupportedError
from h3lean.hosts.comfyui.sampling.keyframes import require_keyframes_fit

VIDEO = 1, 24, 7, 8, 12


def keyframe(height, width, **more):
    return {"resolved_frame_index": 0, "latent": torch.zeros(1, 24, 1, height, width), **more}


@pytest.mark.parametrize(("size", "text"), [((4, 6), "96x64"), ((16, 24), "384x256"), ((12, 8), "128x192")])
def test_a_keyframe_of_another_size_is_explained(size, text):
    with pytest.raises(UnsupportedError, match=f"keyframe of {text}.*Image to Video set to 192x128"):
        require_keyframes_fit([keyframe(8, 12), keyframe(*size)], VIDEO)


def test_what_the_model_takes_passes():
    sound = {"resolved_frame_index": 0, "audio_latent": torch.zeros(1, 32, 2, 8)}
    assert require_keyframes_fit(None, VIDEO) is None
    assert require_keyframes_fit([keyframe(8, 12), sound, keyframe(4, 6, latent_x=2)], VIDEO) is None
    assert require_keyframes_fit([keyframe(8, 12)], (1, 24, 7, 7, 11)) is None  # the model pads odd sides
