"""H3 Lean Text Encoder, on a miniature Qwen3-VL in ComfyUI's own loader, tokenizer and encoder."""

import functools

import pytest
import torch
from support import randn

from benchmarks.qwen import MINIATURE, checkpoint, in_transformers, load_clip, picture, token_error
from h3lean import DoesNotFitError, NonFiniteError, UnsupportedError
from h3lean.bench.measure import Allocations
from h3lean.text import blocks

PROMPT = "A red fox runs through snow at dawn, 一只狐狸, and the camera follows it past 12 birches."
LAYER = "qwen3vl_32b.transformer.model.layers.1"


def comparable(weights):
    """Without the grid of places, which stock stretches in bf16."""
    stored = checkpoint(MINIATURE, weights)
    stored["visual.pos_embed.weight"].zero_()
    return stored


@pytest.fixture(scope="module")
def loaded():
    return functools.cache(lambda weights: load_clip(comparable(weights), MINIATURE))


@pytest.fixture
def clip(loaded):
    return loaded("nvfp4")


@pytest.fixture
def in_float16(monkeypatch):
    """As on every RTX card."""
    from h3lean.hosts.comfyui.text import clip

    monkeypatch.setattr(clip, "compute_dtype", lambda _: torch.float16)


@pytest.fixture
def in_float32(monkeypatch):
    from h3lean.hosts.comfyui.text import clip

    monkeypatch.setattr(clip, "compute_dtype", lambda _: torch.float32)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_VALUES", 40 * MINIATURE.mlp)
    monkeypatch.setattr(blocks, "REPEATED_KEYS", 1)


def lean(clip):
    from h3lean.hosts.comfyui.nodes.text import H3LeanTextEncoder

    return H3LeanTextEncoder.execute(clip)[0]


def qwen(clip):
    return clip.cond_stage_model.qwen3vl_32b.transformer


def with_references(clip):
    video = randn(3, 64, 96, 3, seed=1).sigmoid().cpu()
    items = [{"type": "image", "data": picture(160, 224)}, {"type": "audio"}, {"type": "video", "data": video}]
    return clip.tokenize(PROMPT, minimax_ref_items=items)


def encode(clip, tokens=None):
    return clip.encode_from_tokens_scheduled(tokens or with_references(clip))[0][0]


def lora_for(clip):
    layers = {f"{LAYER}.self_attn.q_proj": (512, 256), f"{LAYER}.mlp.down_proj": (256, 512)}
    layers["qwen3vl_32b.transformer.visual.blocks.1.mlp.linear_fc2"] = (144, 256)
    return {
        f"text_encoders.{name}.lora_{side}.weight": randn(*shape, seed=2).cpu() / 8
        for name, (outputs, inputs) in layers.items()
        for side, shape in (("up", (outputs, 4)), ("down", (4, inputs)))
    }


@pytest.mark.usefixtures("in_float32", "small_chunks")
@pytest.mark.parametrize("weights", ["nvfp4", "int8", "bf16"])
def test_float32_equals_stock(loaded, weights):
    clip = loaded(weights)
    for tokens in (with_references(clip), clip.tokenize(PROMPT), clip.tokenize("")):
        [(actual, extras)] = lean(clip).encode_from_tokens_scheduled(tokens)
        [(expected, stock_extras)] = clip.encode_from_tokens_scheduled(tokens)
        assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
        assert token_error(actual, expected) < 2e-5
        assert extras.keys() == stock_extras.keys()
        assert torch.equal(extras["minimax_token_tags"], stock_extras["minimax_token_tags"])


@pytest.mark.usefixtures("in_float16", "small_chunks")
@pytest.mark.parametrize("weights", ["nvfp4", "int8", "bf16"])
def test_float16_is_closer_to_transformers_float32_than_its_bfloat16(weights, caplog, monkeypatch):
    clip = load_clip(checkpoint(MINIATURE, weights), MINIATURE)
    tokens = with_references(clip)
    exact, rough = (in_transformers(clip, MINIATURE, tokens, each) for each in (torch.float32, torch.bfloat16))
    seen = []
    qwen(clip).visual.merger.norm.register_forward_pre_hook(lambda _, rows: seen.append(rows[0].max()))
    assert 1e-4 < token_error(encode(lean(clip), tokens), exact) < token_error(rough, exact) / 5
    monkeypatch.setattr("h3lean.hosts.comfyui.text.clip.compute_dtype", lambda _: torch.float32)
    assert token_error(encode(lean(clip), tokens), exact) < 2e-5
    assert min(exact.max(), max(seen)) > torch.finfo(torch.float16).max
    assert "h3lean" not in caplog.text


@pytest.mark.usefixtures("in_float16")
@pytest.mark.parametrize("norm", ["model.layers.2.input_layernorm", "visual.blocks.1.norm2"])
def test_an_overflow_is_done_again_in_float32(norm, caplog):
    stored = comparable("bf16")
    stored[f"{norm}.weight"] *= 1e5
    clip = load_clip(stored, MINIATURE)
    actual = encode(lean(clip))
    assert "starts again in float32" in caplog.text
    assert token_error(actual, encode(clip)) < 1e-3


@pytest.mark.usefixtures("in_float16")
def test_nan_is_never_returned(clip):
    with pytest.raises(NonFiniteError, match="text encoder"):
        encode(lean(clip), clip.tokenize(PROMPT, images=[torch.full((1, 64, 64, 3), torch.nan)]))


@pytest.mark.usefixtures("in_float16", "small_chunks")
@pytest.mark.parametrize("loader", ["load_lora_for_models", "load_bypass_lora_for_models"])
@pytest.mark.parametrize("weights", ["nvfp4", "bf16"])
def test_a_lora_counts_before_or_after_the_node(loaded, weights, loader, caplog, monkeypatch):
    import comfy.sd

    def with_lora(clip):
        return getattr(comfy.sd, loader)(None, clip, lora_for(clip), 0, 1)[1]

    clip = loaded(weights)
    plain, expected = encode(clip), encode(with_lora(clip))
    assert token_error(plain, expected) > 0.1
    for each in (lean(with_lora(clip)), with_lora(lean(clip))):
        assert 1e-4 < token_error(encode(each), expected) < 1e-2
    assert token_error(encode(lean(clip)), plain) < 3e-3
    monkeypatch.setattr("h3lean.hosts.comfyui.text.clip.compute_dtype", lambda _: torch.float32)
    assert 0 < token_error(encode(with_lora(lean(clip))), expected) < 2e-5
    assert "h3lean" not in caplog.text


@pytest.mark.usefixtures("in_float16")
def test_quantised_weights_in_a_float16_file_leave_the_activations_unrounded():
    stored = comparable("int8")
    clip = load_clip({k: v.half() if v.dtype == torch.bfloat16 else v for k, v in stored.items()}, MINIATURE)
    assert token_error(encode(lean(clip)), encode(clip)) < 3e-3


@pytest.mark.usefixtures("in_float32")
def test_the_last_layer_and_weighted_tokens_are_stocks(clip):
    cut = clip.clone()
    cut.clip_layer(-2)
    assert token_error(encode(lean(cut)), encode(cut)) < 2e-5 < token_error(encode(cut), encode(clip))
    weighted = {name: [[(token, 1.5) for token, _ in row]] for name, [row] in clip.tokenize(PROMPT).items()}
    assert token_error(lean(clip).encode_from_tokens(weighted), clip.encode_from_tokens(weighted)) < 2e-5


@pytest.mark.usefixtures("in_float16")
def test_the_loaders_output_is_unchanged(clip):
    expected, owners = encode(clip), [clip, *clip.cond_stage_model.modules()]
    names = [set(vars(each)) for each in owners]
    assert not torch.equal(encode(lean(lean(clip))), expected)
    assert [set(vars(each)) for each in owners] == names
    assert torch.equal(encode(clip), expected)


@pytest.mark.usefixtures("in_float16")
def test_a_patched_block_keeps_its_patch(clip, caplog):
    with qwen(clip).model.layers[1].mlp.register_forward_hook(lambda *call: call[2] * 2):
        assert torch.equal(encode(lean(clip)), encode(clip))
    assert "another node has patched it" in caplog.text


@pytest.mark.usefixtures("in_float16")
@pytest.mark.parametrize("failures", [1, 2, 3])
def test_out_of_memory_changes_no_bit_or_is_explained(clip, failures):
    expected, left = encode(lean(clip)), [torch.OutOfMemoryError] * failures

    def fail(*_):
        if left:
            raise left.pop()

    with qwen(clip).model.layers[2].mlp.down_proj.register_forward_pre_hook(fail):
        if failures == 3:
            with pytest.raises(DoesNotFitError, match=r"text encoder ran out of memory, .* evicted\. "):
                encode(lean(clip))
        assert torch.equal(encode(lean(clip)), expected)
    assert not left


@pytest.mark.usefixtures("in_float32", "small_chunks")
def test_memory_grows_with_the_length_and_not_its_square(loaded):
    clip = lean(loaded("bf16"))

    def peak(words):
        with Allocations() as allocations:
            encode(clip, clip.tokenize(" fox" * words))
        return allocations.peak

    peak(1)
    assert peak(1000) < 2 * peak(500)


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize(("tokens", "passes"), [(4096, 1), (41, 2), (1, 3)])
def test_pictures_go_through_the_tower_in_batches(clip, tokens, passes, monkeypatch):
    """Of 35, 6 and 6 tokens."""
    monkeypatch.setattr("h3lean.hosts.comfyui.text.vision.BATCH_TOKENS", tokens)
    expected, calls = encode(clip), []
    with qwen(clip).visual.blocks[0].norm1.register_forward_hook(lambda *_: calls.append(1)):
        assert token_error(encode(lean(clip)), expected) < 2e-5
    assert len(calls) == passes


def test_another_model_is_named():
    import comfy.sd
    import comfy.sd1_clip

    other = comfy.sd.CLIP(no_init=True)
    other.cond_stage_model = comfy.sd1_clip.SD1ClipModel(device="meta")
    with pytest.raises(UnsupportedError, match=r"only on MiniMax H3's .* but this is a SD1ClipModel"):
        lean(other)
