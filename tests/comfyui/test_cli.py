"""What `h3lean plan` and `h3lean doctor` say of ComfyUI, against ComfyUI."""

import pytest
from support import CLIP, DEVICE

from h3lean.bench import synthetic
from h3lean.bench.in_comfyui import ComfySubject
from h3lean.cli import examination, quantities


def test_the_doctors_block():
    recipe = synthetic.Recipe(synthetic.MINIATURE.widths, blocks=1)
    modes = examination.one_block(ComfySubject, DEVICE, False, recipe, CLIP)["modes"]
    assert 0 < modes["lean"]["video_error"] < 1.5 * modes["stock"]["video_error"]


@pytest.mark.parametrize("megapixels", [0.2, 0.4, 0.9, 1, 2])
def test_megapixels_are_the_resolution_selectors(megapixels):
    from comfy_extras.nodes_resolution import ASPECT_RATIOS, ResolutionSelector

    for name, (width, height) in ASPECT_RATIOS.items():
        expected = ResolutionSelector.execute(name, megapixels, 32).result[:2]
        assert quantities.size(f"{megapixels}mp {width}:{height}") == expected
