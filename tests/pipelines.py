"""diffusers' own pipelines, and files in the released forms, with miniature parts."""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file
from support import DEVICE, randn

from h3lean.bench import synthetic


def write(path, tensors, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: each.cpu().contiguous() for name, each in synthetic.as_stored(tensors).items()}, path, metadata)
    return path


def checkpoint(weights="bf16", gated=False, pruned=True):
    tensors = synthetic.checkpoint(replace(synthetic.MINIATURE, weights=weights, gated=gated), DEVICE)
    if not pruned:
        del tensors["adaln_t_table"]
        for layer, shape in (("proj_in", (32, 256)), ("proj_out", (synthetic.TIME_WIDTH, 32))):
            tensors[f"time_embedder.{layer}.weight"] = randn(*shape) * 2 * shape[1] ** -0.5
            tensors[f"time_embedder.{layer}.bias"] = randn(shape[0], seed=1)
    return tensors


def write_repository(folder):
    """What the manual's script takes from MiniMax's: the text encoder and the schedulers."""
    import transformers
    from diffusers import MiniMaxH3Scheduler
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    text = {
        "hidden_size": synthetic.MINIATURE.text_width,
        "intermediate_size": 8,
        "num_hidden_layers": 51,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "vocab_size": 300,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config={**vision, "out_hidden_size": 64})
    tokenizer = transformers.Qwen2Tokenizer({each: n for n, each in enumerate(sorted(ByteLevel.alphabet()))}, [])
    parts = {
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(config),
        "tokenizer": tokenizer,
        "processor": transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor()
        ),
        "scheduler": MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": MiniMaxH3Scheduler(shift=3.0),
    }
    index = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks"}
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        kind = [type(part).__module__.partition(".")[0], type(part).__name__]
        index[name] = [*kind, {"pretrained_model_name_or_path": str(folder), "subfolder": name, "type_hint": kind}]
    (folder / "modular_model_index.json").write_text(json.dumps(index))
