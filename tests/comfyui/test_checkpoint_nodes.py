"""Saving, loading and checkpoints in a real server."""

import asyncio
import os
import re
import shutil
import time
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import miniature

import h3lean
from benchmarks.comfy_server import Graph, serve, write_model
from h3lean.bench import synthetic, synthetic_vae

SIZE = {"width": 64, "height": 32, "length": 5}
HIT, STORED = "Read from disk.", "Computed and stored."
ENTRIES = "user/__cache/h3lean/*.h3cache"


def write_lora(base, name, scale=1.0):
    tensors = synthetic.lora(miniature(), synthetic.LINEARS)
    write_model(base, "loras", name, {key: scale * tensor for key, tensor in tensors.items()})


def write_image(base, name, colour):
    Image.new("RGB", (64, 32), colour).save(base / "input" / name, compress_level=0)


def prepare(base):
    (base / "input").mkdir()
    write_model(base, "diffusion_models", "mini", miniature())
    write_model(base, "vae", "video", synthetic_vae.video_vae(synthetic_vae.MINIATURE))
    write_model(base, "vae", "audio", synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO))
    write_lora(base, "lora")
    write_image(base, "first.png", "red")
    return base


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def server(comfyui, base):
    with serve(comfyui, base) as server:
        yield server


@dataclass
class Run:
    outputs: dict
    work: list

    @property
    def digest(self):
        [digest] = self.outputs["end"]["digest"]
        return digest

    @property
    def said(self):
        return self.text.partition("\n")[0]

    @property
    def text(self):
        return " ".join(each["text"][0] for each in self.outputs.values() if "text" in each)


def run(server, graph):
    start = server.log.stat().st_size
    outputs = server.run(graph)
    assert "failed" not in outputs, outputs
    log = server.log.read_bytes()[start:].decode()
    assert "Traceback" not in log and "WARNING: " not in log, log
    return Run(outputs, re.findall(r"probe: ([a-z ]+)", log) + ["model loaded"] * log.count("model weight dtype"))


def sampled(graph, seed, text="a cat", strength=1.0, lora="lora", model="mini", slot=0, latent=None, lean=None):
    add = graph.add
    model = add("UNETLoader", unet_name=f"{model}.safetensors", weight_dtype="default")
    model = add("LoraLoaderModelOnly", model=model, lora_name=f"{lora}.safetensors", strength_model=strength)
    model = add("ProbeSteps", model=add("H3LeanModel", model=model, attention="auto", **lean) if lean else model)
    conditioning = add("CLIPTextEncode", clip=add("ProbeCLIP"), text=text)
    node, _ = add(
        "SamplerCustomAdvanced",
        noise=add("RandomNoise", noise_seed=seed),
        guider=add("BasicGuider", model=model, conditioning=conditioning),
        sampler=add("KSamplerSelect", sampler_name="euler"),
        sigmas=add("BasicScheduler", model=model, scheduler="simple", steps=1, denoise=0.5 if latent else 1.0),
        latent_image=latent or add("EmptyMiniMaxH3LatentAV", **SIZE),
    )
    return [node, slot]


def ended(graph, value, checkpoint=True, **widgets):
    graph.add(
        "ProbeDigest", "end", value=graph.add("H3LeanCheckpoint", value=value, **widgets) if checkpoint else value
    )
    return graph


def sampling(seed, checkpoint=True, widgets=None, **options):
    graph = Graph()
    return ended(graph, sampled(graph, seed, **options), checkpoint, **(widgets or {}))


def prompting(image="first.png", checkpoint=True, node="MiniMaxH3ImageToVideo"):
    graph = Graph()
    picture = graph.add("LoadImage", image=image)
    inputs = {"clip": graph.add("ProbeCLIP"), "vae": graph.add("ProbeVAELoader", vae_name="video.safetensors")}
    if node == "MiniMaxH3ImageToVideo":
        inputs["first_frame"] = picture
    else:
        inputs["audio_vae"] = graph.add("ProbeVAELoader", vae_name="audio.safetensors")
        inputs.update({"ref_image_size": "match", "ref_images.ref_image_0": picture})
    return ended(graph, graph.add(node, prompt="a dog", **SIZE, **inputs), checkpoint, trust_other_packs=True)


def renumbered(graph):
    def moved(value):
        return [f"7:{value[0]}", value[1]] if isinstance(value, list) else value

    return {
        name if name == "end" else f"7:{name}": {**node, "inputs": {k: moved(v) for k, v in node["inputs"].items()}}
        for name, node in reversed(graph.items())
    }


def forget(server):
    """Empty ComfyUI's own cache."""
    server.request("/free", {"free_memory": True})
    for _ in range(2):  # the flag is read between prompts
        graph = Graph()
        run(server, ended(graph, graph.add("PrimitiveInt", value=0), checkpoint=False))


def saving(seed, prefix, segment=1, **widgets):
    graph = Graph()
    samples = sampled(graph, seed)
    saved = graph.add("H3LeanSaveLatent", samples=samples, filename_prefix=prefix, segment_index=segment, **widgets)
    return ended(graph, saved, checkpoint=False)


def loading(prefix, segment=1, frames=0, checkpoint=False):
    graph = Graph()
    loaded = graph.add("H3LeanLoadLatent", filename_prefix=prefix, segment_index=segment, expected_frames=frames)
    return ended(graph, loaded, checkpoint)


def test_after_a_restart_nothing_above_runs_or_loads_unless_flags_or_code_changed(comfyui, tmp_path):
    graphs = [sampling(1), prompting(), prompting(node="MiniMaxH3ReferenceToVideo")]
    with serve(comfyui, prepare(tmp_path)) as server:
        first = [run(server, graph) for graph in graphs]
        saved = run(server, saving(2, "kept"))
    assert [each.said for each in first] == [STORED] * 3
    assert {"model loaded", "encoder loaded", "encoded", "sampled"} < set(first[0].work)
    with serve(comfyui, tmp_path, "--cache-none", "--preview-size", "256") as server:
        for graph, before in zip(graphs, first, strict=True):
            again = run(server, renumbered(graph))
            assert (again.said, again.work, again.digest) == (HIT, ["digested"], before.digest)
        assert run(server, loading("kept")).digest == saved.digest
        write_image(tmp_path, "first.png", "blue")
        assert run(server, graphs[2]).digest != first[2].digest
    with serve(comfyui, tmp_path, "--cache-classic", "--use-split-cross-attention") as server:
        before = run(server, graphs[0])
        assert "the launch flag --use-split-cross-attention, from False to True" in before.text
        write_lora(tmp_path, "lora", 2.0)
        assert run(server, graphs[0]).digest != before.digest
    with serve(comfyui, tmp_path) as server:
        (tmp_path / "custom_nodes" / "probe" / "update.py").touch()
        assert "probe was updated after ComfyUI started" in run(server, sampling(1)).said


@pytest.mark.parametrize(
    ("seed", "change", "told"),
    [
        (10, {"seed": 11}, "noise_seed of RandomNoise (node 5), from 10 to 11"),
        (12, {"text": "a cow " * 9}, "text of CLIPTextEncode (node 4)"),
        (13, {"strength": 0.5}, "strength_model of LoraLoaderModelOnly (node 1), from 1.0 to 0.5"),
        (14, {"slot": 1}, "value of H3LeanCheckpoint (node 11)"),
    ],
)
def test_any_change_above_misses_and_is_named(server, seed, change, told):
    assert run(server, sampling(seed)).said == STORED
    changed = run(server, sampling(**{"seed": seed, **change}))
    assert changed.text == f"{STORED}\nChanged since it last stored: {told}."
    assert changed.digest == run(server, sampling(**{"seed": seed, **change}, checkpoint=False)).digest


def test_memory_counts_for_float_weights(server):
    run(server, sampling(15, lean={"memory": "auto"}))
    assert run(server, sampling(15, lean={"memory": "auto", "budget_gib": 0.0})).said == HIT
    changed = run(server, sampling(15, lean={"memory": "lowest"}))
    assert "memory in the model of SamplerCustomAdvanced (node 11), from auto to lowest" in changed.text


def test_memory_and_budget_sample_again_only_where_a_bit_changes(server, base):
    def drafting(checkpoint=True, **dials):
        return run(server, sampling(16, checkpoint, model="int8", strength=0.0, lean={"memory": "auto", **dials}))

    write_model(base, "diffusion_models", "int8", miniature("int8"))
    roomy, lowest = drafting(kernels="kitchen"), drafting(kernels="kitchen", memory="lowest")
    assert (roomy.said, lowest.said) == (STORED, STORED) and roomy.digest != lowest.digest
    for memory, first in (("auto", roomy), ("lowest", lowest)):
        dials = {"kernels": "kitchen", "memory": memory, "budget_gib": 2.0}
        again = drafting(**dials)
        assert (again.said, again.digest) == (HIT, first.digest)
        assert drafting(checkpoint=False, **dials).digest == first.digest


def test_a_deep_graph(server):
    graph = Graph()
    value = graph.add("EmptyMiniMaxH3LatentAV", **SIZE)
    for _ in range(300):
        value = graph.add("LatentBatchSeedBehavior", samples=value, seed_behavior="fixed")
    saved = graph.add("H3LeanSaveLatent", samples=value, filename_prefix="deep", segment_index=1)
    assert STORED in run(server, ended(graph, saved)).text


def test_a_chain_of_checkpoints_reads_each_file_once(base, monkeypatch):
    from comfy_execution.graph import DynamicPrompt

    from h3lean.hosts.comfyui.checkpoints import checkpoint, named_files
    from h3lean.hosts.comfyui.nodes.checkpoints import H3LeanCheckpoint

    read, graph = [], Graph()
    monkeypatch.setattr("folder_paths.input_directory", str(base / "input"))
    monkeypatch.setattr(named_files, "_file_identity", read.append)
    monkeypatch.setitem(import_module("nodes").NODE_CLASS_MAPPINGS, "H3LeanCheckpoint", H3LeanCheckpoint)
    value = graph.add("EmptyLatentImage")
    for shot in range(8):
        write_image(base, f"shot{shot}.png", "red")
        masked = graph.add("SetLatentNoiseMask", samples=value, mask=graph.add("LoadImage", image=f"shot{shot}.png"))
        value = graph.add("H3LeanCheckpoint", f"shot{shot}", value=masked)
    prompt = DynamicPrompt(graph)
    assert len({asyncio.run(checkpoint.fingerprint(prompt, f"shot{shot}")) for shot in range(8)}) == len(read) == 8


def test_an_unchanged_graph_runs_nothing_below_either(server):
    run(server, sampling(20))
    assert run(server, sampling(20)).work == []


@pytest.mark.parametrize("seen_by_a_checkpoint", [True, False])
@pytest.mark.parametrize("kind", ["lora", "model"])
def test_a_file_replaced_under_comfyuis_cache_gives_the_new_result(server, base, kind, seen_by_a_checkpoint):
    def write(name, scale):
        if kind == "lora":
            return write_lora(base, name, scale)
        tensors = miniature()
        tensors["final_layer.video_out.weight"] *= scale
        return write_model(base, "diffusion_models", name, tensors)

    name = f"{kind}{seen_by_a_checkpoint}"
    write(name, 1.0)
    write(f"{name}_twin", 2.0)
    expected = run(server, sampling(30, checkpoint=False, **{kind: f"{name}_twin"})).digest
    assert run(server, sampling(30, checkpoint=seen_by_a_checkpoint, **{kind: name})).digest != expected
    [path] = base.rglob(f"{name}.safetensors")
    times = path.stat()
    write(name, 2.0)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run(server, sampling(30, **{kind: name})).digest == expected
    assert run(server, sampling(30, **{kind: name})).work == []
    forget(server)
    again = run(server, sampling(30, **{kind: name}))
    assert (again.said, again.digest) == (HIT, expected)


def test_an_image_counts_by_content(server, base):
    write_image(base, "keyframe.png", "red")
    red = run(server, prompting("keyframe.png"))
    write_image(base, "keyframe.png", "green")
    assert run(server, prompting("keyframe.png")).digest != red.digest
    write_image(base, "keyframe.png", "red")
    forget(server)
    again = run(server, prompting("keyframe.png"))
    assert (again.said, again.digest) == (HIT, red.digest)


def test_an_embedding_that_a_prompt_names_counts(server, base):
    for value in (0.0, 1.0):
        write_model(base, "embeddings", "style", {"emb_params": torch.full((1, 4), value)})
        assert "encoded" in run(server, sampling(40, text="a cat, embedding:style")).work


def test_refining_differently_never_repeats_the_first_pass(server):
    def two_passes(seed):
        graph = Graph()
        draft = graph.add("H3LeanCheckpoint", value=sampled(graph, 50))
        return ended(graph, sampled(graph, seed, latent=draft))

    assert run(server, two_passes(51)).work.count("sampled") == 2
    forget(server)
    assert run(server, two_passes(52)).work.count("sampled") == 1


def test_a_new_take_runs_again_and_is_kept(server):
    run(server, sampling(60))
    assert run(server, sampling(60, widgets={"take": 2})).work.count("sampled") == 1
    forget(server)
    assert run(server, sampling(60, widgets={"take": 2})).said == HIT


def test_a_damaged_entry_is_a_miss(server, base):
    before = set(base.glob(ENTRIES))
    first = run(server, sampling(70))
    [entry] = set(base.glob(ENTRIES)) - before
    entry.write_bytes(entry.read_bytes()[:-4] + b"\0\0\0\0")
    forget(server)
    again = run(server, sampling(70))
    assert (again.said, again.digest) == (STORED, first.digest)
    assert "gone or damaged" in again.text


def scaling(kind, **widgets):
    graph = Graph()
    return ended(graph, graph.add(kind, samples=sampled(graph, 80)), **widgets)


@pytest.mark.parametrize(
    ("kind", "trust", "reason"),
    [
        ("ProbeScale", False, "turn on trust_other_packs"),
        ("ProbeAlways", True, "every time"),
        ("ProbeNotIdempotent", True, "different results"),
    ],
)
def test_a_node_that_cannot_be_fingerprinted_misses(server, base, kind, trust, reason):
    results = []
    for scale in "23":
        (base / "input" / "scale.txt").write_text(scale)
        forget(server)
        results.append(run(server, scaling(kind, trust_other_packs=trust)))
        assert re.search(f"not stored: {kind} .*{reason}", results[-1].said)
    assert results[0].digest != results[1].digest


def test_a_new_take_renews_a_node_that_was_wrongly_trusted(server, base):
    (base / "input" / "scale.txt").write_text("2")
    first = run(server, scaling("ProbeScale", trust_other_packs=True))
    (base / "input" / "scale.txt").write_text("3")
    assert run(server, scaling("ProbeScale", trust_other_packs=True, take=2)).digest != first.digest


def test_a_computed_file_name_misses(server):
    graph = sampling(90)
    name = graph.add("StringConcatenate", string_a="lora.safe", string_b="tensors", delimiter="")
    graph["1"]["inputs"]["lora_name"] = graph.add("ComfySwitchNode", switch=True, on_true=name, on_false=name)
    assert "lora_name is computed" in run(server, graph).said


def test_a_file_that_changes_during_the_run_is_not_stored(server, base):
    write_image(base, "moving.png", "red")
    graph = prompting("moving.png", checkpoint=False)
    latent = graph.add("ProbeMeddle", samples=[graph["end"]["inputs"]["value"][0], 1], name="moving")
    assert "changed during the run" in run(server, ended(graph, latent, trust_other_packs=True)).said


def test_another_packs_loader_is_not_trusted_with_a_replaced_file(server, base):
    graph = prompting()
    graph["2"]["inputs"]["vae_name"] = "replaced.safetensors"
    for weights, said in (("int8", "stored"), ("fp16", "may still hold a replaced file")):
        write_model(base, "vae", "replaced", synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights)))
        assert said in run(server, graph).said


def test_checkpoints_made_at_run_time(server):
    def unfolding(width):
        graph = Graph()
        return ended(graph, graph.add("ProbeExpand", width=width), checkpoint=False)

    narrow, wide = run(server, unfolding(96)), run(server, unfolding(128))
    forget(server)
    again = run(server, unfolding(96))
    assert (wide.said, again.said) == (STORED, HIT)
    assert again.digest == narrow.digest != wide.digest


def test_a_list_passes_through_whole(server):
    graph = Graph()
    batches = graph.add("RebatchLatents", latents=graph.add("EmptyLatentImage", width=64, height=64, batch_size=3))
    graph[batches[0]]["inputs"]["batch_size"] = 2
    result = run(server, ended(graph, batches))
    assert len(set(result.outputs["end"]["digest"])) == 2
    assert "a list" in result.said


def test_the_limit_evicts_no_saved_file(server, base):
    run(server, saving(100, "precious"))
    for seed in (101, 102, 103):
        assert run(server, sampling(seed, widgets={"limit_gib": 10_000 / 2**30})).said == STORED
    assert 0 < sum(path.stat().st_size for path in base.glob(ENTRIES)) <= 10_000
    assert run(server, loading("precious")).digest


def test_masks_come_back_and_loading_follows_the_file(server, base):
    for seed in (110, 111):
        graph = Graph()
        mask = graph.add("SolidMask", value=0.25, width=8, height=8)
        masked = graph.add("SetLatentNoiseMask", samples=sampled(graph, seed), mask=mask)
        saved = graph.add("H3LeanSaveLatent", samples=masked, filename_prefix=" 草稿\\第 1 场 ", segment_index=3)
        expected = run(server, ended(graph, saved, checkpoint=False)).digest
        assert run(server, loading("草稿/第 1 场", 3, frames=5, checkpoint=True)).digest == expected
        assert run(server, loading("草稿/第 1 场", 3)).digest == expected
    origin = h3lean.load_latent(base / "output" / "草稿" / "第 1 场_0003.h3latent").origin
    assert {"noise_seed": 111} in [node["inputs"] for node in origin["graph"].values()]
    assert "segments of this prefix: 3." in server.run(loading("草稿/第 1 场", 4))["failed"]
    assert "5 frames, not 22" in server.run(loading("草稿/第 1 场", 3, frames=22))["failed"]


def test_saving_runs_when_the_file_is_not_its_own_and_only_then(server, base):
    first = run(server, saving(120, "again"))
    assert run(server, saving(120, "again")).work == []
    run(server, saving(121, "again"))
    run(server, saving(120, "again"))
    assert run(server, loading("again")).digest == first.digest
    computed = saving(122, ["prefix", 0])
    computed.add("PrimitiveString", "prefix", value="again")
    for disturb in (lambda: run(server, computed), (base / "output" / "again_0001.h3latent").unlink):
        disturb()
        run(server, saving(120, "again"))
        assert run(server, loading("again")).digest == first.digest


def test_myangs_files_both_ways(server, base):
    run(server, saving(130, "theirs", 2, myang_name=True, frames=6))
    assert h3lean.load_latent(base / "output" / "theirs_一采检查点_第02段.h3pass1").label == 6
    shutil.copy(Path(__file__).parents[1] / "data" / "myang.h3pass1", base / "output" / "old_一采检查点_第03段.h3pass1")
    assert run(server, loading("old", 3, frames=125)).digest == run(server, loading("old", 3, frames=124)).digest


def test_a_bad_prefix_is_refused_before_sampling_or_else_rescued(server, base):
    assert "outside the output folder" in server.run(saving(140, "../escape"))["failed"]
    graph = saving(140, ["prefix", 0])
    graph.add("PrimitiveString", "prefix", value="../escape")
    prefix = re.search(r"filename_prefix (\S+),", server.run(graph)["failed"])[1]
    assert run(server, loading(prefix)).digest == run(server, sampling(140, checkpoint=False)).digest


@pytest.mark.parametrize("node", ["VAEDecode", "H3LeanDecodeVideo"])
def test_a_failed_decode_leaves_the_whole_latent(server, node):
    graph = Graph()
    vae = graph.add("ProbeVAELoader", vae_name="video.safetensors", out_of_memory=True)
    vae = graph.add("H3LeanVAE", vae=vae, device="default")
    graph.add("ProbeSink", value=graph.add(node, samples=sampled(graph, 160), vae=vae))
    prefix = re.search(r"filename_prefix (\S+),", server.run(graph)["failed"])[1]
    assert run(server, loading(prefix)).digest == run(server, sampling(160, checkpoint=False)).digest


def digests_under(server, base, folder):
    names = [path.relative_to(base / "output").as_posix() for path in (base / "output" / folder).rglob("*.h3latent")]
    return sorted(run(server, loading(name)).digest for name in names)


def test_a_list_does_not_overwrite_itself(server, base):
    graph = Graph()
    items = {f"inputs.input{index}": sampled(graph, 150 + index) for index in range(3)}
    graph.add("H3LeanSaveLatent", samples=graph.add("CreateList", **items), filename_prefix="list/a", segment_index=1)
    run(server, graph)
    assert len(set(digests_under(server, base, "list"))) == 3


def test_what_a_save_displaces_is_named_and_kept_once(server, base):
    first, second, *_ = (run(server, saving(seed, "seeds/H3", 2)) for seed in (170, 171, 170, 171))
    assert first.text == "Saved seeds/H3_0002.h3latent"
    loaded = run(server, loading(second.text.partition(" kept as ")[2]))
    assert loaded.digest == first.digest
    assert "\n64x32, 5 frames (0.2 s), with sound, seed 170, saved 20" in loaded.text
    assert run(server, loading("seeds/H3", 2)).digest == second.digest
    assert digests_under(server, base, "seeds/earlier") == sorted([first.digest, second.digest])


def test_two_saves_of_one_name_keep_both_and_do_not_run_again(server, base):
    def save(samples):
        return graph.add("H3LeanSaveLatent", samples=samples, filename_prefix="twice/H3", segment_index=1)

    graph = Graph()
    refined = run(server, ended(graph, save(sampled(graph, 181, latent=save(sampled(graph, 180)))), checkpoint=False))
    assert run(server, graph).work == []
    assert run(server, loading("twice/H3")).digest == refined.digest
    assert len(set(digests_under(server, base, "twice"))) == 2


def test_tokens_name_the_file_and_do_not_make_the_node_run_again(server, base):
    graph = saving(190, "%date:yyyy%/%RandomNoise.noise_seed% %width% %hour%%minute%%second%")
    assert re.fullmatch(r"Saved 2\d{3}/190 64 \d{6}_0001.h3latent", run(server, graph).text)
    time.sleep(1)
    assert run(server, graph).work == []


def test_a_target_that_cannot_be_written_is_refused_before_sampling_or_else_rescued(server, base):
    (base / "output" / "taken_0001.h3latent").mkdir(parents=True)
    (base / "output" / "notes").touch()
    assert "prompt_outputs_failed_validation" in server.run(saving(200, "notes/H3"))["failed"]
    prefix = re.search(r"filename_prefix (\S+),", server.run(saving(200, "taken"))["failed"])[1]
    assert run(server, loading(prefix)).digest == run(server, sampling(200, checkpoint=False)).digest


@pytest.mark.parametrize("tidied", [True, False])
def test_a_checkpoint_below_a_file_that_the_same_prompt_writes(server, base, tidied):
    def reloading(checkpoint):
        loaded = graph.add("H3LeanLoadLatent", filename_prefix=f"{tidied}/a", segment_index=1, expected_frames=0)
        return ended(graph, sampled(graph, 210, latent=loaded), checkpoint)

    run(server, saving(211, f"{tidied}/a"))
    for seed in (212, 213):
        if tidied:
            shutil.rmtree(base / "output" / "True")
        graph = saving(seed, f"{tidied}/a")
        cause = "not there yet" if tidied else "changed during the run"
        assert re.search(f"not stored: .*{cause}", run(server, reloading(True)).text)
    graph = Graph()
    assert run(server, reloading(True)).digest == run(server, reloading(False)).digest


@pytest.mark.parametrize("source", ["PrimitiveString", "StringTrim"])
def test_a_name_that_comes_over_a_link_follows_its_file(server, source):
    graph = loading(["name", 0])
    graph.add(
        source, "name", **({"value": "linked"} if "Primitive" in source else {"string": "linked", "mode": "Both"})
    )
    for seed in (220, 221):
        expected = run(server, saving(seed, "linked")).digest
        assert run(server, graph).digest == expected
    assert (run(server, graph).work == []) == (source == "PrimitiveString")


def test_another_packs_pair_loads_from_the_input_folder(server, base):
    expected = run(server, saving(230, "pair")).digest
    latent = h3lean.load_latent(base / "output" / "pair_0001.h3latent")
    save_file({"video": latent.video, "audio": latent.audio}, base / "input" / "pair.safetensors")
    for name in ("pair.safetensors [input]", "input/pair.safetensors", str(base / "input" / "pair.safetensors")):
        assert run(server, loading(name, 7)).digest == expected
