"""Runs that are cut short and queued again, in a real server."""

import json
import re
import shutil
import time
from dataclasses import replace

import pytest
from support import miniature

from benchmarks.comfy_server import lean, lora, write_model
from benchmarks.resume import RESUMING, Job, serving
from h3lean.bench import synthetic
from h3lean.geometry import Clip

JOB = Job(clip=Clip(64, 32, 5), steps=5)
CACHED = replace(JOB, steps=10, patches=[*RESUMING, ("H3LeanStepCache", {"threshold": 1.0})])
EASY = {"reuse_threshold": 2.0, "start_percent": 0.15, "end_percent": 0.75, "verbose": False}
FLOAT = {"unet_name": "float.safetensors"}
SPARSE = {"method": "sol", "density": 0.3, "steps": "middle", "min_tokens": 0}


def write_lora(base, name, scale=1.0):
    tensors = synthetic.lora(miniature(), synthetic.LINEARS)
    write_model(base, "loras", name, {key: scale * tensor for key, tensor in tensors.items()})


def prepare(base):
    write_model(base, "diffusion_models", "few", miniature("int8"))
    write_model(base, "diffusion_models", "float", miniature())
    write_lora(base, "few")
    write_lora(base, "changing")
    (base / "input").mkdir()
    return base


@pytest.fixture(scope="module")
def shared(comfyui, tmp_path_factory):
    with serving(comfyui, prepare(tmp_path_factory.mktemp("resume"))) as server:
        yield server


@pytest.fixture
def server(shared):
    shutil.rmtree(runs(shared), ignore_errors=True)
    set_gain(shared, 1.5)
    return shared


def runs(server):
    return server.log.parent / "user" / "__cache" / "h3lean" / "runs"


def set_gain(server, gain):
    (server.log.parent / "input" / "gain.txt").write_text(str(gain))


def log(server):
    return server.log.read_text(encoding="utf-8")


def report(server):
    return log(server).rpartition("run report")[2]


def finish(server, job):
    """The outcome and its report, once it is shown to have an undisturbed run's bits."""
    outcome, said = job.run(server), report(server)
    expected = job.undisturbed.run(server)
    assert outcome["digest"] == expected["digest"]
    return outcome["computed"], expected["computed"], said


def eventually(condition):
    return any(condition() or time.sleep(0.05) for _ in range(100))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sampler": "euler_ancestral"},
        {"sampler": "heun"},
        {"negative": 1},
        {"masked": True},
        {"patches": [*lora("few"), *RESUMING]},
        {"patches": [*RESUMING, ("H3LeanSparse", SPARSE)], "clip": Clip(192, 160, 22)},
        {"patches": [*RESUMING, ("H3LeanMultiGPU", {"devices": "cpu,cpu", "min_sequence_length": 0})]},
    ],
    ids=["multistep", "ancestral", "two evaluations", "cfg", "mask", "lora", "sparse", "two cards"],
)
def test_a_cancelled_run_carries_on_with_the_same_bits(server, changes):
    job = replace(JOB, **changes)
    if "MultiGPU" in str(job) and server.request("/system_stats")["devices"][0]["type"] == "cuda":
        job = replace(job, patches=[*RESUMING, ("H3LeanMultiGPU", {"devices": "0,0", "min_sequence_length": 0})])
    job.cut_short(server, 3)
    computed, whole, said = finish(server, job)
    assert computed == whole - 3
    assert "Resumed: " in said and "another node answered" not in said


def test_easycache_rebuilds_its_state_from_the_replay(server):
    job = replace(JOB, steps=10, patches=[("EasyCache", EASY), *RESUMING])
    job.cut_short(server, 6, "error")
    computed, whole, _ = finish(server, job)
    assert 0 < computed < whole < 10


@pytest.mark.parametrize(("negative", "after"), [(0, 4), (0, 7), (1, 11), (1, 14)])
def test_the_step_cache_is_filled_again_and_skips_the_same_steps(server, negative, after):
    job = replace(CACHED, negative=negative)
    job.cut_short(server, after)
    computed, whole, said = finish(server, job)
    skips = re.compile("Step cache: skipped .*")
    assert skips.search(said)[0] == skips.search(report(server))[0]
    assert computed < whole if after > 4 else computed <= whole


def test_a_finished_run_is_replayed_whole_with_the_step_cache_too(server):
    CACHED.run(server)
    assert finish(server, CACHED)[0] == 0


def test_a_model_node_of_any_kind_resumes_by_default(server):
    job = replace(JOB, patches=[("H3LeanSparse", SPARSE)])
    job.cut_short(server, 3)
    assert job.run(server)["computed"] == 2


def test_turned_off_it_keeps_nothing(server):
    JOB.undisturbed.cut_short(server, 3)
    assert not runs(server).exists()


def test_a_run_keeps_its_form_when_memory_is_lowered(server):
    JOB.cut_short(server, 3)
    lowest = replace(JOB, patches=lean(resume=True, memory="lowest"))
    outcome = lowest.run(server)
    assert (outcome["computed"], outcome["digest"]) == (2, JOB.undisturbed.run(server)["digest"])
    assert finish(server, JOB)[0] == 5  # once it is delivered, other dials ask for a run of their own


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"negative": 2}, "the conditioning"),
        ({"masked": True}, "the latent or its mask"),
        ({"steps": 6}, "the schedule"),
        ({"sampler": "euler"}, "the sampler"),
        ({"patches": [*lora("few"), *RESUMING]}, "the model, a LoRA or a patch"),
    ],
)
def test_any_change_starts_anew_and_is_named(server, changes, why):
    job = replace(JOB, negative=1)
    job.cut_short(server, 4)
    computed, whole, said = finish(server, replace(job, **changes))
    assert computed == whole and f"this has changed: {why}" in said


def test_steps_of_a_file_that_the_host_still_held_are_not_taken_for_its_successor(server):
    job = replace(JOB, patches=[*lora("changing"), *RESUMING])
    job.undisturbed.run(server)
    write_lora(server.log.parent, "changing", 2.0)
    job.cut_short(server, 3)
    server.request("/free", {"free_memory": True})
    server.unload()
    computed, whole, said = finish(server, job)
    assert computed == whole and "gave another result" in said


def test_under_another_packs_patch_one_step_is_computed_again(server):
    job = replace(JOB, patches=[("ResumePatch", {"counts": False}), *RESUMING])
    job.cut_short(server, 3)
    assert finish(server, job)[0] == 3
    set_gain(server, 2.5)
    computed, whole, said = finish(server, job)
    assert computed == whole and "gave another result" in said


def test_a_patch_that_remembers_sees_every_step(server):
    job = replace(JOB, patches=[("ResumePatch", {"counts": True}), *RESUMING])
    job.cut_short(server, 3)
    computed, whole, said = finish(server, job)
    assert computed == whole and "a patch of resume_nodes.py remembers earlier steps" in said


def test_a_damaged_step_is_computed_again(server):
    CACHED.cut_short(server, 9)
    path = sorted(runs(server).glob("*/*.h3step"))[7]
    path.write_bytes(path.read_bytes()[:-2] + b"xx")
    computed, whole, said = finish(server, CACHED)
    assert computed < whole and "damaged" in said


def test_a_folder_that_cannot_be_written_fails_no_run(server):
    runs(server).parent.mkdir(parents=True, exist_ok=True)
    runs(server).touch()
    try:
        assert "no more steps are kept" in finish(server, JOB)[2]
    finally:
        runs(server).unlink()


def with_a_saved_file(graph):
    image = graph.add("EmptyImage", width=8, height=8, batch_size=1, color=0)
    graph.add("SaveImage", images=image, filename_prefix="saved")
    return graph


def test_a_saved_run_is_dropped(server):
    assert "failed" not in server.run(with_a_saved_file(JOB.graph()))
    assert eventually(lambda: not any(runs(server).iterdir()))


def test_a_run_is_dropped_once_a_later_prompt_saves_it_from_the_hosts_cache(server):
    graph = JOB.graph()
    failing = {"class_type": "ProbeScale", "inputs": {"samples": ["sampler", 0]}}  # its file is missing
    end = {"class_type": "ResumeOutcome", "inputs": {"samples": ["failing", 0]}}
    assert "scale.txt" in server.run({**graph, "failing": failing, "end": end})["failed"]
    [run] = runs(server).iterdir()
    assert "failed" not in server.run(with_a_saved_file(graph))
    assert eventually(lambda: not run.exists())


def test_hooks_in_a_conditioning_count_as_part_of_the_model(server):
    def hooked(strength, *mishap):
        graph = JOB.graph(*mishap)
        guider = next(node["inputs"] for node in graph.values() if node["class_type"] == "BasicGuider")
        hooks = graph.add("CreateHookLoraModelOnly", lora_name="few.safetensors", strength_model=strength)
        inputs = {"cond_NEW": guider["conditioning"], "strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        guider["conditioning"] = graph.add("ConditioningSetProperties", **inputs)
        return server.run({**graph, "0": {**graph["0"], "inputs": {**graph["0"]["inputs"], **FLOAT}}})

    assert hooked(1.0, "cancel", 3) == {"failed": "execution_interrupted"}
    assert [hooked(strength)["end"]["result"][0]["computed"] for strength in (0.5, 1.0)] == [5, 3]


def test_after_kills_a_restart_names_the_workflow_and_carries_on(comfyui, tmp_path):
    base, workflow = prepare(tmp_path), {"nodes": [{"widgets_values": [7, "猫"]}]}
    decoded, previewed = replace(JOB, seed=1), replace(JOB, seed=2)
    with serving(comfyui, base) as server:
        previewed.run(server)
        expected = [job.undisturbed.run(server)["digest"] for job in (JOB, decoded)]
        extras = {"extra_pnginfo": {"workflow": workflow}}
        with pytest.raises(OSError):
            server.wait(server.request("/prompt", {"prompt": JOB.graph("kill", 3), "extra_data": extras})["prompt_id"])
    with serving(comfyui, base, "--disable-metadata") as server:
        [named] = re.findall(r"64x32x5 in 5 steps was left unfinished .* drag (.*) into", log(server))
        assert json.loads((base / named).read_bytes()) == workflow
        decoded.cut_short(server, 0, "kill in the decode")
    with serving(comfyui, base) as server:
        assert (log(server).count("was left unfinished"), log(server).count(" drag ")) == (2, 1)
        outcomes = [job.run(server) for job in (JOB, decoded)]
    assert [(each["digest"], each["computed"]) for each in outcomes] == [(expected[0], 2), (expected[1], 0)]
