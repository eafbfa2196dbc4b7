"""Other packs' patches, written here as those packs write them."""

import copy
from types import SimpleNamespace

import pytest
import torch
from sampling import ROUNDING, blocks, lean, record, sample
from support import CLIP, CUT, DEVICE, error, miniature

import h3lean
from h3lean import Sparse
from h3lean.backends.eager import EagerBackend
from h3lean.bench import in_comfyui, synthetic


@pytest.fixture
def h3():
    from comfy.ldm.minimax import model

    return model


@pytest.fixture
def largest_chunk(monkeypatch):
    """The most tokens that the lean MLP and the lean Q/K/V projection have had at once."""
    seen = {}
    for name, position in (("add_mlp_", 1), ("project_heads", 0)):
        original = getattr(EagerBackend, name)

        def watched(ops, *args, name=name, position=position, original=original, **kwargs):
            seen[name] = max(seen.get(name, 0), len(args[position]))
            return original(ops, *args, **kwargs)

        monkeypatch.setattr(EagerBackend, name, watched)
    return seen


def patched_both_ways(model, patch):
    return patch(lean(model, **CUT)), lean(patch(model.clone()), **CUT)


def assert_matches_stock(model, patch):
    expected = sample(patch(model.clone()))
    assert error(expected, sample(model)) > 0.01
    for patcher in patched_both_ways(model, patch):
        assert error(sample(patcher), expected) < 5 * ROUNDING


def test_a_block_slot_patch(model, largest_chunk):
    def patch(patcher):
        def blend(args, extra):
            before = args["img"].clone()
            return {"img": (extra["original_block"](args)["img"] + before) / 2}

        patcher.set_model_patch_replace(blend, "dit", "double_block", 0)
        return patcher

    assert_matches_stock(model, patch)
    assert largest_chunk == {"add_mlp_": 196, "project_heads": 196}


def test_an_attention_override_is_kept_by_auto_only(model):
    heads = []

    def patch(patcher):
        def halved(attend, q, k, v, count, **kwargs):
            heads.append(count)
            return attend(q, k, v, count, **kwargs) / 2

        patcher.model_options["transformer_options"]["optimized_attention_override"] = halved
        return patcher

    assert_matches_stock(model, patch)
    heads.clear()
    sample(patch(lean(model)))
    assert heads == [4, 4]
    assert error(sample(patch(lean(model, attention="exact"))), sample(model)) < ROUNDING


def test_a_layers_preferred_attention_is_passed_on(model, monkeypatch):
    from comfy.ldm.modules import attention

    seen, original = [], attention.optimized_attention
    preferred = vars(blocks(model)[1].attn)["comfy_attention"] = SimpleNamespace(function=original)
    monkeypatch.setattr(
        attention, "optimized_attention", lambda *a, **k: seen.append(k.pop("preferred_attention")) or original(*a, **k)
    )
    patched = lean(model)
    sample(patched)
    assert seen == [preferred]
    assert "named by the checkpoint" in record(patched).summary


@pytest.mark.parametrize("part", ["", ".attn", ".mlp", ".norm2"])
def test_a_replaced_forward(model, largest_chunk, part):
    def patch(patcher):
        module = patcher.get_model_object(f"diffusion_model.blocks.0{part}")
        patcher.add_object_patch(
            f"diffusion_model.blocks.0{part}.forward", lambda *a, **k: type(module).forward(module, *a, **k) / 2
        )
        return patcher

    assert_matches_stock(model, patch)
    assert largest_chunk == {"add_mlp_": 196, "project_heads": 196}


def test_a_forward_replaced_on_the_class(model, h3, monkeypatch):
    rows, original = [], h3.MLP.forward
    monkeypatch.setattr(h3.MLP, "forward", lambda mlp, x: rows.append(len(x)) or original(mlp, x) / 2)
    expected = sample(model)
    rows.clear()
    assert error(sample(lean(model, **CUT)), expected) < ROUNDING
    assert max(rows) == 196


def with_attention_argument(patcher):
    """As current ComfyUI's sparse node does, through the block's `attention=`."""
    block = blocks(patcher)[0]

    def attention(h, rope_freqs=None, transformer_options=None):
        return block.attn(h, rope_freqs=rope_freqs, transformer_options=transformer_options) / 2

    def patch(args, _):
        positional = (args[name] for name in ("img", "t_emb", "mod_segments", "rope_freqs"))
        return {"img": block(*positional, transformer_options=args["transformer_options"], attention=attention)}

    patcher.set_model_patch_replace(patch, "dit", "double_block", 0)
    return patcher


def test_the_attention_argument(model):
    patched = with_attention_argument(lean(model, **CUT))
    result = sample(patched)
    assert "runs in place of ours" in record(patched).summary
    hook = blocks(model)[0].attn.register_forward_hook(lambda _, __, out: out / 2)
    assert error(result, sample(model)) < ROUNDING
    hook.remove()


def test_two_sparse_attentions_are_a_named_clash(model):
    with pytest.raises(h3lean.UnsupportedError, match=r"another node's patch.*both replace the attention"):
        sample(with_attention_argument(lean(model, sparse=Sparse())))
    patched = lean(model, sparse=Sparse())
    patched.add_callback_with_key("on_prepare_state", "block_sparse_attention", lambda *_: pytest.fail("it sampled"))
    with pytest.raises(h3lean.UnsupportedError, match="Model Sparse Attention node"):
        sample(patched)


def test_an_unknown_keyword_goes_to_the_hosts_block(model):
    def patch(args, _):
        return blocks(model)[0](args["img"], args["t_emb"], args["mod_segments"], args["rope_freqs"], newer=1)

    patched = lean(model)
    patched.set_model_patch_replace(patch, "dit", "double_block", 0)
    with pytest.raises(TypeError, match=r"^DiTBlock.forward\(\) got an unexpected keyword argument 'newer'"):
        sample(patched)


def test_a_controlnets_own_blocks_are_chunked_too(model, h3, monkeypatch):
    import comfy.model_patcher

    control = torch.nn.Sequential(copy.deepcopy(blocks(model)[0]))
    control_patcher = comfy.model_patcher.ModelPatcher(control, DEVICE, DEVICE)

    class Control:
        def __call__(self, args, extra):
            stream = args["img"].clone()
            out = extra["original_block"](args)
            rest = (args[name] for name in ("t_emb", "mod_segments", "rope_freqs", "transformer_options"))
            out["img"].add_(h3.DiTBlock.forward(control[0], stream, *rest), alpha=0.5)
            return out

        def models(self):
            return [control_patcher]

    def patch(patcher):
        patcher.set_model_patch_replace(Control(), "dit", "double_block", 0)
        return patcher

    assert_matches_stock(model, patch)
    rows = []
    for layer in (control[0].attn.qkv_proj, control[0].mlp.fc1):
        layer.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    sample(patch(lean(model, **CUT)))
    assert max(rows) == 196


def test_beside_a_pack_that_protects_float16(h3, monkeypatch):
    """Such a pack widens the residual in the block, and has out_proj and the MLP return float32."""
    tensors = dict(miniature())
    tensors["blocks.0.attn.out_proj.weight"] = tensors["blocks.0.attn.out_proj.weight"] * 30_000
    conditioning = [[synthetic.text_states(256, 40, sinks=False), {}]]

    def run(patcher):
        return in_comfyui.sample(patcher, CLIP, 1, conditioning)

    exact, model = (
        run(in_comfyui.load(synthetic.in_float32(tensors), torch.float32)),
        in_comfyui.load(tensors, torch.float16),
    )
    block_forward = h3.DiTBlock.forward
    monkeypatch.setattr(h3.DiTBlock, "forward", lambda block, x, *a, **k: block_forward(block, x.float(), *a, **k))
    for block in blocks(model):
        for norm in (block.norm1, block.norm2):
            norm.register_forward_hook(lambda _, __, out: out.half())
        out = block.attn.out_proj
        out.forward = lambda x, forward=out.forward: forward(x / 64).float() * 64
    for module in model.model.modules():
        if hasattr(module, "comfy_cast_weights"):
            module.comfy_cast_weights = True
    for precision in ("auto", "fp16"):
        assert error(run(lean(model, precision=precision, **CUT)), exact) < 0.01


def test_a_final_layer_with_more_arguments_gets_them(h3):
    from h3lean.hosts.comfyui.sampling.forward import _final_layer

    seen = []

    class Newer(h3.FinalLayer):
        def forward(self, x, t_emb, video_seg, audio_seg, sigma, sigmas, shifts):
            seen.append((sigma, sigmas, shifts))
            return x[slice(*video_seg[:2])], x[slice(*audio_seg[:2])]

    x = torch.arange(5000.0)[:, None]
    video, audio = _final_layer(Newer.__new__(Newer), x, None, (90, 5000, 0), (40, 90, 0), 0.5, None, shifts=(12, 3))
    assert torch.equal(torch.cat([audio, video]), x[40:])
    assert seen == [(0.5, None, (12, 3))] * 3
