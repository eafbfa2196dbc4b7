"""Weight formats, LoRAs and offloading."""

import json

import pytest
import torch
from sampling import ROUNDING, blocks, lean, record, sample
from support import CUT, DEVICE, error, identical, miniature, randn

from h3lean.bench import in_comfyui, synthetic
from h3lean.bench.synthetic import lora
from h3lean.geometry import Clip


@pytest.fixture(autouse=True)
def block_scaled_products_are_emulated_on_the_cpu(monkeypatch):
    """Some tests force them there. comfy-kitchen falls back on a RuntimeError, but torch 2.13 raises a ValueError."""

    def refuse(*_, **__):
        raise RuntimeError("the CPU has no block-scaled product")

    if DEVICE.type == "cpu":
        for name in ("mxfp8", "nvfp4"):
            monkeypatch.setattr(f"comfy_kitchen.scaled_mm_{name}", refuse)


def stored_as(name, **marker):
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    stored = dict(miniature())
    for key, weight in miniature().items():
        layer = key.removesuffix(".weight")
        if key.startswith("blocks.") and layer.endswith(synthetic.LINEARS):
            scale = {"scale": "recalculate"} if name.startswith("float8") else {}
            stored.update(
                QuantizedTensor.from_float(weight, QUANT_ALGOS[name]["comfy_tensor_layout"], **scale).state_dict(key)
            )
            text = json.dumps({"format": name, **marker}).encode()
            stored[f"{layer}.comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
    return stored


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "mxfp8", "nvfp4", "asym_w4a8_int8", "convrot_w4a4", "int8_tensorwise"]
)
@pytest.mark.parametrize("native", [True, False])
def test_quantised_formats_run_by_head_group(name, native):
    model = in_comfyui.load(stored_as(name), torch.bfloat16)
    for module in model.model.modules():
        if getattr(module, "quant_format", None):
            if native and module._full_precision_mm and DEVICE.type == "cuda":
                pytest.skip(f"this card has no {name} product")
            module._full_precision_mm = not native
    exact = sample(in_comfyui.load(synthetic.in_float32(miniature()), torch.float32))[0]
    patched = lean(model, **CUT)
    result = sample(patched)
    assert error(result[0], exact) < 1.25 * error(sample(model)[0], exact)
    assert "host's own code" not in record(patched).summary
    assert error(sample(lean(model, heads_per_group=4, chunk_tokens=128)), result) < 0.01


@pytest.mark.parametrize("bypass", [False, True])
@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize("layers", [synthetic.LINEARS, ("mlp.fc2",)])
def test_loras_in_either_node_order(model, bypass, lora_first, layers):
    import comfy.sd

    def with_lora(patcher):
        load = comfy.sd.load_bypass_lora_for_models if bypass else comfy.sd.load_lora_for_models
        return load(patcher, None, lora(miniature(), layers), 1.0, 0.0)[0]

    base, expected = sample(model), sample(with_lora(model))
    assert error(expected, base) > 0.05
    patched = lean(with_lora(model), **CUT) if lora_first else with_lora(lean(model, **CUT))
    assert error(sample(patched), expected) < 5 * ROUNDING
    assert error(sample(lean(model, **CUT)), base) < ROUNDING


@pytest.mark.parametrize("bypass", [False, True])
def test_a_lora_on_fc2_alone_reaches_int8_weights(int8_model, bypass):
    import comfy.sd

    adapter = lora(miniature(), ("mlp.fc2",))
    exact = in_comfyui.load(synthetic.in_float32(miniature("int8")), torch.float32)
    expected = sample(comfy.sd.load_lora_for_models(exact, None, adapter, 1.0, 0.0)[0])
    load = comfy.sd.load_bypass_lora_for_models if bypass else comfy.sd.load_lora_for_models
    assert error(sample(load(lean(int8_model, **CUT), None, adapter, 1.0, 0.0)[0]), expected) < 0.04
    assert error(sample(exact), expected) > 0.1


def bypassed(patcher, change=lambda tensors: tensors, strength=1.0):
    import comfy.sd

    return comfy.sd.load_bypass_lora_for_models(
        patcher, None, change(lora(miniature(), synthetic.LINEARS)), strength, 0
    )[0]


def with_extra(suffix, value):
    return lambda tensors: tensors | {name.replace("lora_A.weight", suffix): value for name in tensors if "_A" in name}


@pytest.mark.parametrize(
    ("change", "opaque"),
    [(with_extra("alpha", torch.tensor(3.0)), False), (with_extra("dora_scale", torch.ones(1, 1)), True)],
)
def test_only_plain_bypass_loras_are_sliced_by_head(model, change, opaque):
    adapted = bypassed(model, change, strength=-0.7)
    expected, patched = sample(adapted), lean(adapted, **CUT)
    assert error(sample(patched), expected) < 5 * ROUNDING
    assert ("8 layers through the host's own code" in record(patched).summary) == opaque


def test_bypass_loras_add_up_and_other_wrappers_keep_their_place(model):
    from comfy.weight_adapter import BypassForwardHook, LoRAAdapter

    attn = blocks(model)[0].attn
    attn.out_proj.forward = lambda x, forward=attn.out_proj.forward: 2 * forward(x)
    for seed, (layer, rank) in enumerate([(attn.qkv_proj, 3), (attn.qkv_proj, 6), (attn.out_proj, 2)]):
        up, down = randn(layer.out_features, rank, seed=seed), randn(rank, layer.in_features, seed=seed + 5) / 40
        BypassForwardHook(layer, LoRAAdapter(set(), (up, down, None, None, None, None)), 0.5 + seed).inject()
    patched = lean(model, **CUT)
    assert error(sample(patched), sample(model)) < 5 * ROUNDING
    assert "1 layers through the host's own code" in record(patched).summary


@pytest.mark.parametrize(
    ("forward", "plain"),
    [
        (lambda layer, x, term: layer(x).add_(term(x)), True),
        (lambda layer, x, term: layer(x) + term(x) * 1.5, False),
        (lambda layer, x, term: layer(x) + term(x).clamp(-3, 3), False),
        (lambda layer, x, term: layer(x * 2) + term(x), False),
        (lambda layer, x, term: layer(x) * 0.9 + term(x), False),
    ],
)
def test_another_packs_adapter_is_known_by_what_it_computes(model, forward, plain):
    from comfy.weight_adapter import BypassForwardHook, LoRAAdapter

    class Custom(LoRAAdapter):
        def bypass_forward(self, layer, x):
            up, down = self.weights[:2]
            return forward(layer, x, lambda rows: rows @ down.T @ up.T * self.multiplier)

    adapter = Custom(set(), (randn(1536, 4), randn(4, 256, seed=1) / 16, 2.0, None, None, None))
    BypassForwardHook(blocks(model)[0].attn.qkv_proj, adapter, 0.7).inject()
    patched = lean(model, **CUT)
    assert error(sample(patched), sample(model)) < 5 * ROUNDING
    assert ("host's own code" not in record(patched).summary) == plain


def test_the_report_says_when_we_apply_what_stock_drops(int8_model):
    adapted = bypassed(int8_model, lambda tensors: {name: each for name, each in tensors.items() if "fc2" in name})
    dropped = identical(sample(adapted), sample(int8_model))
    assert error(sample(patched := lean(adapted)), sample(int8_model)) > 0.1
    assert ("fc2 part is applied" in record(patched).summary) == dropped


def test_a_bypass_lora_on_the_keys_alone(model):
    """Later releases give the hook an offset. Stock gets the same LoRA, padded with zeros."""
    from comfy.weight_adapter import BypassForwardHook, LoRAAdapter

    up, down = randn(512, 4), randn(4, 256, seed=1) / 16
    adapter = LoRAAdapter(set(), (torch.nn.functional.pad(up, (0, 0, 512, 512)), down, None, None, None, None))
    (hook := BypassForwardHook(blocks(model)[0].attn.qkv_proj, adapter)).inject()
    expected = sample(model)
    adapter.weights, hook.offset = (up, *adapter.weights[1:]), (0, 512, 512)
    assert error(sample(lean(model, **CUT)), expected) < 5 * ROUNDING


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
@pytest.mark.parametrize("settings", [CUT, {"memory": "lowest"}, {"devices": [DEVICE] * 2, "split": "blocks"}], ids=str)
def test_a_bypass_lora_on_int8_weights_is_as_accurate_as_stock(int8_model, kernels, settings):
    def without_fc2(tensors):  # whose LoRA ComfyUI 0.33 drops
        return {name: tensor for name, tensor in tensors.items() if "fc2" not in name}

    clip, adapted = Clip(384, 256, 22), bypassed(int8_model, without_fc2)
    reference = in_comfyui.load(synthetic.in_float32(miniature("int8")), torch.float32)
    exact = sample(bypassed(reference, without_fc2), clip)[0]
    ours = sample(lean(adapted, kernels=kernels, **settings), clip)[0]
    assert error(ours, exact) < 1.05 * error(sample(adapted, clip)[0], exact)


def test_a_weight_function_runs_once_a_block_not_once_a_chunk(model):
    calls = []
    model.add_weight_wrapper("diffusion_model.blocks.0.mlp.fc1.weight", lambda weight: calls.append(1) or weight * 2)
    expected = sample(model)
    assert error(sample(lean(model, **CUT)), expected) < ROUNDING
    assert len(calls) == 2


def test_a_layer_that_asks_for_its_own_forward_gets_it(model):
    blocks(model)[0].attn.qkv_proj.comfy_force_forward = True
    patched = lean(model, **CUT)
    assert error(sample(patched), sample(model)) < ROUNDING
    assert "1 layers through the host's own code" in record(patched).summary


@pytest.mark.gpu
@pytest.mark.parametrize("with_lora", [False, True])
def test_weights_offloaded_by_the_legacy_patcher(monkeypatch, with_lora):
    import comfy.model_management as management
    import comfy.sd

    def load(state):
        monkeypatch.setattr(management, "vram_state", state)
        stored = {name: tensor.cpu() for name, tensor in synthetic.as_stored(miniature("int8")).items()}
        model = comfy.sd.load_diffusion_model_state_dict(stored)
        return (
            comfy.sd.load_lora_for_models(model, None, lora(miniature(), synthetic.LINEARS), 1, 0)[0]
            if with_lora
            else model
        )

    resident = sample(lean(load(management.VRAMState.NORMAL_VRAM), **CUT))
    offloaded = load(management.VRAMState.NO_VRAM)
    result = sample(lean(offloaded, **CUT))
    assert blocks(offloaded)[0].mlp.fc1.weight.device.type == "cpu"
    assert error(result, sample(offloaded)) < 0.04
    assert with_lora or identical(result, resident)
    assert error(sample(lean(offloaded, devices=[DEVICE] * 2, split="blocks", **CUT)), result) <= 0.01 * with_lora


@pytest.mark.parametrize("name", ["float8_e4m3fn", "mxfp8", "asym_w4a8_int8", "convrot_w4a4", "int8_tensorwise"])
def test_quantised_formats_can_be_lent_to_other_cards(name):
    model = in_comfyui.load(stored_as(name), torch.bfloat16)
    if DEVICE.type == "cpu":
        for module in model.model.modules():
            module._full_precision_mm = False
    assert error(sample(lean(model, devices=[DEVICE] * 2, split="blocks")), sample(lean(model))) < 0.01
