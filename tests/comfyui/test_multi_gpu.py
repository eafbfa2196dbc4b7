"""H3LeanMultiGPU in real ComfyUI, with all shards on the one test device."""

import pytest
import torch
from sampling import blocks, cancel_in_attention, lean, record, sample
from shards import CLIP, devices, tensors, with_speeds
from support import DEVICE, error, identical, randn

import h3lean
from benchmarks.probe_nodes.vaes import load_vae
from h3lean.bench import in_comfyui, synthetic, synthetic_vae
from h3lean.parallel.schedule import ShardedSchedule


@pytest.fixture
def model(monkeypatch):
    with_speeds(monkeypatch)
    return in_comfyui.load(synthetic.as_stored(tensors()), torch.bfloat16)


def multi_gpu(patcher, cards=3, split="blocks"):
    return lean(patcher, devices=cards if isinstance(cards, str) else devices(cards), split=split)


def test_the_node_works_before_or_after_the_model_node(model):
    from h3lean.hosts.comfyui.nodes.sampling import H3LeanModel, H3LeanMultiGPU

    def with_model(patcher):
        return H3LeanModel.execute(patcher, attention="auto", memory="lowest")[0]

    def with_cards(patcher):
        return H3LeanMultiGPU.execute(patcher, devices=f"{DEVICE}, {DEVICE}", min_sequence_length=32768)[0]

    expected = sample(with_model(model))
    for patcher in (with_cards(with_model(model)), with_model(with_cards(model))):
        assert identical(sample(patcher), expected)
        assert len(record(patcher).plan.shards) == 2


@pytest.mark.parametrize(("split", "mode"), [("heads", "heads in"), ("blocks", "whole blocks in")])
def test_shards_with_a_lora_change_no_bit(model, split, mode):
    import comfy.sd

    def with_lora(patcher):
        return comfy.sd.load_lora_for_models(patcher, None, synthetic.lora(tensors(), synthetic.LINEARS), 1.0, 0.0)[0]

    sharded = with_lora(lean(multi_gpu(model, split=split), heads_per_group=2))
    assert identical(sample(sharded, CLIP), sample(with_lora(lean(model)), CLIP))
    assert mode in record(sharded).summary


def test_the_residual_stays_spread_from_block_to_block(model, monkeypatch):
    calls, spread = [], ShardedSchedule._spread
    monkeypatch.setattr(ShardedSchedule, "_spread", lambda *args: calls.append(spread(*args)))
    sample(multi_gpu(model))
    assert len(calls) == 1 < len(blocks(model))


def test_a_weight_function_runs_once_a_block(model):
    calls = []
    model.add_weight_wrapper("diffusion_model.blocks.0.mlp.fc1.weight", lambda weight: calls.append(1) or weight * 2)
    assert error(sample(multi_gpu(model)), sample(lean(model))) < 0.02
    assert len(calls) == 2


def halve_after_first_block(args, extra):
    return {"img": extra["original_block"](args)["img"] / 2}


def patch_a_slot(patcher):
    patcher.set_model_patch_replace(halve_after_first_block, "dit", "double_block", 0)


def patch_a_slot_during_the_forward(patcher):
    def wrapper(executor, x, timestep, context, options, **kwargs):
        patches = {"dit": {("double_block", 0): halve_after_first_block}}
        return executor(x, timestep, context, {**options, "patches_replace": patches}, **kwargs)

    patcher.add_wrapper("diffusion_model", wrapper)


def run_the_blocks_from_a_wrapper(patcher):
    def wrapper(executor, *args, **kwargs):
        network, first = executor.class_obj, executor.class_obj.blocks[0]
        with first.register_forward_hook(lambda _, __, out: out / 2):
            return type(network)._forward(network, *args, **kwargs)

    patcher.add_wrapper("diffusion_model", wrapper)


def keep_the_hosts_block(patcher):
    block = blocks(patcher)[0]
    patcher.add_object_patch(
        "diffusion_model.blocks.0.forward", lambda *args, **kwargs: type(block).forward(block, *args, **kwargs) / 2
    )


@pytest.mark.parametrize(
    ("patch", "split"),
    [
        (patch_a_slot, "auto"),
        (keep_the_hosts_block, "auto"),
        (patch_a_slot_during_the_forward, "blocks"),
        (run_the_blocks_from_a_wrapper, "blocks"),
    ],
)
def test_patches_see_the_whole_residual(model, patch, split):
    patch(model)
    assert identical(sample(multi_gpu(model, split=split)), sample(lean(model)))


def test_an_attention_override_runs_on_every_shard(model):
    heads = []
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda attend, *args, **kwargs: (
        heads.append(args[3]) or attend(*args, **kwargs)
    )
    model = lean(model, heads_per_group=2)  # for so few tokens, the host picks its kernel by the size of a call
    expected = sample(model)
    heads.clear()
    assert identical(sample(sharded := multi_gpu(model)), expected)
    assert sum(heads) == 2 * 10
    assert all(shard.heads for shard in record(sharded).plan.shards)


def test_cancel_stops_all_shards_within_a_round(model):
    import comfy.model_management as management

    calls = cancel_in_attention(model)
    with pytest.raises(management.InterruptProcessingException):
        sample(lean(multi_gpu(model, 2), heads_per_group=2))
    assert len(calls) <= 2
    assert not any({"forward", "_forward"} & vars(module).keys() for module in model.model.modules())


def test_a_choice_that_cannot_be_met_fails_at_the_node(model):
    with pytest.raises(h3lean.UnsupportedError, match=f"{DEVICE} has the model; cuda:63 does not exist"):
        multi_gpu(model, "gpu:63")
    with pytest.raises(h3lean.UnsupportedError, match="transformer under torchrun"):
        multi_gpu(model, "distributed")


@pytest.mark.parametrize("cards", ["auto", "disabled"])
def test_one_card_alone_gives_the_same_result(model, cards):
    assert identical(sample(multi_gpu(model, cards, "auto")), sample(lean(model)))


def test_the_vae_node_spreads_its_tiles(caplog):
    from h3lean.hosts.comfyui.nodes.decoding import H3LeanVAE

    # In floats, since on later releases one card runs the host's blocks, which round INT8 differently.
    vae = load_vae(synthetic.in_float32(synthetic_vae.video_vae(synthetic_vae.MINIATURE)), dtype=torch.float32)
    alone, shared = (H3LeanVAE.execute(vae, device="default", devices=each)[0] for each in ("1", f"{DEVICE},{DEVICE}"))
    with caplog.at_level("INFO"):
        assert error(shared.decode(randn(1, 24, 7, 2, 30)), alone.decode(randn(1, 24, 7, 2, 30))) < 1e-5
    assert f"on {DEVICE} and {DEVICE}" in caplog.text
    with pytest.raises(h3lean.UnsupportedError, match="cuda:63 does not exist"):
        H3LeanVAE.execute(vae, device="default", devices="cuda:63")
