"""Prompts written for the packs that h3lean replaces, through the API."""

import pytest
import torch
from installed import MODEL, VIDEO_VAE, installed

import h3lean
from benchmarks.comfy_server import Graph
from h3lean import Sparse
from h3lean.geometry import Clip
from h3lean.settings import Settings

CLIP = Clip(192, 160, 39)
STAR7, PREFIX = "MiniMaxH3ActivationChunkStar7", "video/H3_长视频"
SEVEN = {
    **{"chunk_tokens": 8192, "auto_halve_on_oom": True, "verbose": True, "mlp_chunk_tokens": 4096},
    **{"disable_dynamic_prefetch": True, "reuse_mlp_weights": True, "attention_backend": "comfy_kitchen_int8"},
}
EIGHT = {**SEVEN, "disable_dynamic_prefetch": "实验功能已移除", "qkv_chunk_tokens": 0}
NINE = {**EIGHT, "disable_dynamic_prefetch": "off", "out_proj_chunk_tokens": 4096}

# All 19 values of Star7 2.16, and the 7 that earlier releases had.
BACKENDS = """existing comfy_kitchen_int8 sla_sm75_qk_int8_pv_fp16 sla_sm75_all_int8 sol_sm75_all_int8 vsa_sm75
hybrid_sm75_ck_sla_all_int8 hybrid_sm75_ck_sol_all_int8 hybrid_sm75_ck_vsa sla_sm80+_qk_int8_pv_bf16
sla_sm80+_all_int8 sol_sm80+_bf16_official sol_sm80+_all_int8 vsa_sm80+ hybrid_sm80+_ck_sla_all_int8
hybrid_sm80+_ck_sol_all_int8 hybrid_sm80+_ck_sla_qk_int8_pv_bf16 hybrid_sm80+_ck_sol_bf16_official hybrid_sm80+_ck_vsa
sla_sm75_all_int8_experimental sla_sm80+_all_int8_experimental sol_sm75_all_int8_experimental
sol_sm80+_all_int8_experimental sla_sm80+_qk_int8_pv_fp16 hybrid_sm80+_ck_sla_qk_int8_pv_fp16
sol_sm75_qk_int8_pv_fp16"""


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    with installed(comfyui, tmp_path_factory.mktemp("replaced")) as server:
        yield server


@pytest.mark.parametrize("backend", BACKENDS.split())
def test_every_backend_is_mapped(model, backend, monkeypatch):
    from h3lean.hosts.comfyui.nodes import replaced

    monkeypatch.setattr(replaced, "_has_int8_attention", lambda device: True)
    node = replaced.stand_ins()[0]
    assert node.validate_inputs(backend) is True
    method = next((method for method in ("sla", "sol", "vsa") if method in backend), None)
    sparse = method and Sparse(method, 0.1 if method == "vsa" else 0.15, "middle" if "hybrid" in backend else "all", 0)
    attention = "int8" if "kitchen" in backend or "_ck_" in backend else "auto"
    [patched] = node.execute(model=model, **{**NINE, "attention_backend": backend}).args
    assert patched.get_attachment("h3lean").settings == Settings(attention=attention, sparse=sparse)


@pytest.mark.parametrize(
    "patch",
    [
        (STAR7, SEVEN),
        (STAR7, EIGHT),
        (STAR7, NINE),
        ("MiniMaxH3RoPEChunkPatch", SEVEN),
        ("MiniMaxH3AttentionParallel", {"devices": "auto", "min_sequence_length": 32768}),
        ("MiniMaxH3AttentionParallel", {"devices": "disabled", "min_sequence_length": 1}),
    ],
)
def test_a_model_patch_samples_as_our_node(server, patch):
    int8 = torch.cuda.is_available() and "attention_backend" in patch[1]
    ours = ("H3LeanModel", {"attention": "int8" if int8 else "auto", "memory": "auto"})
    assert server.sample(MODEL, [patch], CLIP, 1)["sha256"] == server.sample(MODEL, [ours], CLIP, 1)["sha256"]


def test_a_backend_that_we_lack_is_refused_before_anything_runs(server):
    graph = Graph()
    graph.add("ProbeResult", samples=graph.sample(MODEL, [(STAR7, {"attention_backend": "new"})], graph.empty(CLIP), 1))
    refusal = server.run(graph)["failed"]
    assert "Choose it again" in refusal
    assert "custom_validation_failed" in refusal


def test_the_barrier_and_the_pinned_vae_decode_the_same_frames(server):
    graph = Graph()
    latent, vae = graph.empty(Clip(64, 32, 5)), graph.add("VAELoader", vae_name=f"{VIDEO_VAE}.safetensors")
    graph.add(
        "ProbeDigest",
        "ours",
        value=graph.add("VAEDecode", samples=latent, vae=graph.add("H3LeanVAE", vae=vae, device="default")),
    )
    latent = graph.add("H3LatentPhaseBarrier", "barrier", av_latent=latent)
    vae = graph.add("H3PinnedVAEDevice", vae=vae, device="gpu:0")
    graph.add("ProbeDigest", "theirs", value=graph.add("VAEDecode", samples=latent, vae=vae))
    outputs = server.run(graph)
    assert outputs["theirs"] == outputs["ours"]
    assert "released" in outputs["barrier"]["text"][0]


def saved(server, segment, steps):
    graph = Graph()
    samples = graph.sample(MODEL, [], graph.empty(CLIP), steps)
    widgets = {"filename_prefix": PREFIX, "segment_index": segment, "frames": 125}
    graph.add("ProbeDigest", "end", value=graph.add("H3Pass1CheckpointSave", samples=samples, **widgets))
    return server.run(graph)["end"]


def loaded(server, segment, frames=125, checkpoint=False):
    graph = Graph()
    value = graph.add("H3Pass1CheckpointLoad", filename_prefix=PREFIX, segment_index=segment, expected_frames=frames)
    graph.add("ProbeDigest", "end", value=graph.add("H3LeanCheckpoint", value=value) if checkpoint else value)
    outputs = server.run(graph)
    return outputs.get("end", outputs)


def test_myangs_nodes_keep_its_file_name_and_its_labels(server):
    digest = saved(server, 3, steps=1)
    latent = h3lean.load_latent(server.log.parent / "output" / "video" / "H3_长视频_一采检查点_第03段.h3pass1")
    assert (latent.label, latent.clip) == (125, CLIP)
    assert loaded(server, 3) == digest
    assert "not 243" in loaded(server, 3, frames=243)["failed"]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_myangs_loader_follows_its_file(server, checkpoint):
    for steps in (1, 2):
        assert saved(server, 4, steps) == loaded(server, 4, checkpoint=checkpoint)


def test_myangs_saver_runs_only_if_its_output_is_used(server):
    assert not server.request("/object_info/H3Pass1CheckpointSave")["H3Pass1CheckpointSave"]["output_node"]


ORIGINAL = """
class Original:
    RETURN_TYPES, FUNCTION, CATEGORY = (), "run", "original"
    INPUT_TYPES = classmethod(lambda cls: {{}})

NODE_CLASS_MAPPINGS = {{"{}": Original}}
"""


def test_an_installed_pack_keeps_its_node_whatever_the_order(comfyui, tmp_path):
    """ComfyUI loads the folders of extra paths before custom_nodes if they are the default, and otherwise after."""
    ids = {"early": "H3LatentPhaseBarrier", "late": STAR7}
    for name, node_id in ids.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(ORIGINAL.format(node_id))
    paths = tmp_path / "paths.yaml"
    paths.write_text("early:\n  custom_nodes: early\n  is_default: true\nlate:\n  custom_nodes: late\n")
    with installed(comfyui, tmp_path, "early.py", "late.py", "--extra-model-paths-config", paths) as server:
        nodes = server.request("/object_info")
    for node_id in ids.values():
        assert (nodes[node_id]["category"], nodes[node_id]["display_name"]) == ("original", node_id)
    assert nodes["H3PinnedVAEDevice"]["deprecated"]
