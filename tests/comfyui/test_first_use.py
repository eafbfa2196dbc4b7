"""A LoRA that dynamic VRAM merges into a float layer, through the host's own cast."""

import torch
from sampling import lean, sample
from support import identical, randn


def about_to_be_merged(layer):
    """As dynamic VRAM leaves a layer whose weight has just been copied to its place on the card."""
    from comfy.memory_management import interpret_gathered_like, vram_aligned_size

    stored, change = [layer.weight, layer.bias], randn(*layer.weight.shape) / 10
    place = layer.weight.new_empty(vram_aligned_size(stored), dtype=torch.uint8)
    for copy, tensor in zip(interpret_gathered_like(stored, place), stored, strict=True):
        copy.copy_(tensor)
    layer.seed_key, layer.weight_lowvram_function = "adaln", lambda weight: weight + change.to(weight)
    layer._prefetch = {
        "signature": 1,
        "resident": False,
        "needs_cast": False,
        "xfer_dest": place,
        "cast_geometry": stored,
    }


def test_the_first_step_after_a_merge_has_the_bits_of_later_ones(int8_model, monkeypatch):
    import comfy.ops

    model = lean(int8_model)
    layer = model.model.diffusion_model.blocks[0].adaln_proj.linear.bfloat16()  # as an INT8 model has it on a GPU
    unmerged = sample(model)
    about_to_be_merged(layer)
    cast = comfy.ops.cast_bias_weight

    def cast_on_any_device(module, x=None, *args, compute_dtype=None, want_requant=False, **kwargs):
        if module is not layer:
            return cast(module, x, *args, compute_dtype=compute_dtype, want_requant=want_requant, **kwargs)
        resolve = comfy.ops.resolve_cast_module_with_vbar
        return *resolve(layer, x.dtype, x.device, x.dtype, compute_dtype, want_requant), None

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_on_any_device)
    first, second = sample(model), sample(model)
    assert identical(first, second) and not identical(first, unmerged)
