"""ComfyUI's official H3 templates in a real server, with and without our nodes."""

import pytest
import torch
from installed import installed
from support import error, frames_of
from template_files import write_files

from benchmarks.templates import as_switched, inputs_of, reports, set_everywhere, template, with_our_nodes
from benchmarks.workflows import BYPASSED, MUTED, to_prompt

pytest.importorskip("comfyui_workflow_templates_json", reason='needs the templates: pip install ".[test]"')

TEXT_TO_VIDEO, CONTROLNET = "video_minimax_h3_t2v", "video_minimax_h3_fun_controlnet_union"
TEMPLATES = [
    TEXT_TO_VIDEO,
    "video_minimax_h3_i2v",
    "video_minimax_h3_i2v_continuation",
    "video_minimax_h3_r2v",
    "video_minimax_h3_multiframe_reference",
    CONTROLNET,
    "image_minimax_h3_t2i",
    "video_fastvideo_fasth3_t2v",
    "video_fastvideo_fasth3_i2v",
    "video_fasth3_ominiref_r2v",
    "video_minimax_h3_character_swap",
    "video_pika_h3_flex_t2v",
    "video_pika_h3_flex_fl2va",
    "video_pika_h3_flex_ref2va",
]
WIDTH, HEIGHT, FRAMES, STEPS = 288, 64, 22, 2  # two tiles, since the host decodes a single one
CLOSE = 0.03  # two correct INT8 paths round differently


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    with installed(comfyui, tmp_path_factory.mktemp("templates")) as server:
        yield server


@pytest.fixture(scope="module")
def object_info(server):
    return server.request("/object_info")


@pytest.fixture
def opened(server, object_info):
    def open_small(name, changed=None, **widgets):
        prompt = to_prompt(template(name), object_info)
        skip_pose_estimation(prompt)
        if changed:
            prompt[changed(prompt)]["inputs"].update(widgets)
        prompt = as_switched(prompt)
        if missing := lacking(prompt, object_info):
            pytest.skip(f"this ComfyUI lacks {', '.join(sorted(missing))}")
        write_files(server.log.parent, prompt)
        set_everywhere(prompt, width=WIDTH, height=HEIGHT, steps=STEPS)
        set_everywhere(prompt, bit_depth=8)  # 0.33 has no `auto`
        for seconds in inputs_of(prompt, "PrimitiveFloat").values():  # the duration, and the guides' times
            seconds["value"] /= 10
        [sampler] = inputs_of(prompt, "SamplerCustomAdvanced")
        prompt.add("ProbeResult", "latent", samples=[sampler, 0])
        return prompt

    return open_small


def lacking(prompt, object_info):
    from comfy.latent_formats import LatentFormat

    missing = {node["class_type"] for node in prompt.values()} - object_info.keys()
    if inputs_of(prompt, "EmptyLatentImage") and not hasattr(LatentFormat, "fix_empty_latent"):
        missing.add("H3 sampling from EmptyLatentImage")
    return missing


def skip_pose_estimation(prompt):
    """It needs two other models. The video's own frames are the control."""
    for drawing in inputs_of(prompt, "SDPoseDrawKeypoints"):
        [frames] = inputs_of(prompt, "GetVideoComponents").values()
        subgraph = drawing.split(":")[0]
        for node_id in [each for each in prompt if each.startswith(f"{subgraph}:")]:
            del prompt[node_id]
        prompt.add("GetVideoComponents", drawing, **frames)


def run(server, prompt):
    """The sampled latent, and the frames of the saved video or image."""
    outputs = server.run(prompt)
    assert "failed" not in outputs, outputs["failed"]
    [saver] = {**inputs_of(prompt, "SaveVideo"), **inputs_of(prompt, "SaveImage")}
    [file] = outputs[saver]["images"]
    frames = frames_of(server.log.parent / "output" / file["subfolder"] / file["filename"])
    return torch.tensor(outputs["latent"]["result"][0]["sample"]), frames


def lean_decodes(server):
    return server.log.read_text(encoding="utf-8").count("h3lean: decoding")


def latent_like_stocks(server, prompt):
    expected, _ = run(server, prompt)
    before, decodes = len(reports(server)), lean_decodes(server)
    latent, frames = run(server, with_our_nodes(prompt))
    [report] = reports(server)[before:]
    length = 1 if inputs_of(prompt, "SaveImage") else FRAMES
    steps = next((each["sigmas"].count(",") for each in inputs_of(prompt, "ManualSigmas").values()), STEPS)
    assert f"{WIDTH}x{HEIGHT}x{length}: {steps} steps" in report
    assert lean_decodes(server) > decodes
    assert frames.shape == (length, HEIGHT, WIDTH, 3)
    assert error(latent, expected) < CLOSE
    return latent


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_gives_stocks_result(server, opened, name):
    latent_like_stocks(server, opened(name))


def turbo_switch(prompt):
    [lora] = inputs_of(prompt, "LoraLoaderModelOnly")
    switches = inputs_of(prompt, "ComfySwitchNode").values()
    return next(each["switch"][0] for each in switches if each["on_true"] == [lora, 0])


def control(prompt):
    return next(iter(inputs_of(prompt, "MiniMaxH3FunControlNetApply")))


@pytest.mark.parametrize(
    ("name", "changed", "widgets"),
    [(TEXT_TO_VIDEO, turbo_switch, {"value": True}), (CONTROLNET, control, {"strength": 0})],
    ids=["turbo on", "control off"],
)
def test_a_templates_setting_takes_effect(server, opened, name, changed, widgets):
    as_saved, _ = run(server, with_our_nodes(opened(name)))
    assert error(latent_like_stocks(server, opened(name, changed, **widgets)), as_saved) > 5 * CLOSE


@pytest.mark.parametrize(("mode", "source"), [(BYPASSED, ["140:127", 0]), (MUTED, None)], ids=["bypassed", "muted"])
def test_a_node_that_is_switched_off_is_left_out(object_info, mode, source):
    workflow = template(TEXT_TO_VIDEO)
    [subgraph] = workflow["definitions"]["subgraphs"]
    next(node for node in subgraph["nodes"] if node["type"] == "LoraLoaderModelOnly")["mode"] = mode
    prompt = to_prompt(workflow, object_info)
    assert not inputs_of(prompt, "LoraLoaderModelOnly")
    assert prompt["140:135"]["inputs"].get("on_true") == source
