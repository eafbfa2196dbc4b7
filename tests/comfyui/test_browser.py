"""The examples and other packs' workflows in the real frontend. Each test leaves a screenshot in its tmp_path."""

import json
import re

import av
import pytest
import torch
from browser import browsing
from installed import EXAMPLES, REPOSITORY
from support import error, frames_of

import h3lean
from benchmarks.workflows import BYPASSED

SMALL = {"width": 256, "height": 256, "length": 39, "steps": 3, "min_tokens": 0}
MODEL_NODES = {"H3 long clip with sparse attention": "H3LeanSparse", "H3 on several GPUs": "H3LeanMultiGPU"}
DRAFTS, FILM = ["H3 draft then refine", "H3 draft then learned upscale"], "H3 film in three shots"
TINY = {"width": 64, "height": 64, "length": 39, "steps": 1}
REPORT, STAR7 = "h3lean_text", "MiniMaxH3ActivationChunkStar7"


@pytest.fixture(scope="module")
def session(comfyui, tmp_path_factory):
    with browsing(comfyui, tmp_path_factory.mktemp("browser")) as frontend:
        yield frontend


@pytest.fixture
def frontend(session, tmp_path):
    session.wait_until_idle()  # or the end of an earlier test's run would pass for that of this one's
    session.errors.clear()
    yield session
    session.page.screenshot(path=tmp_path / "screenshot.png")
    for setting in ("Comfy.VueNodes.Enabled", "Comfy.RightSidePanel.IsOpen", "Comfy.Workflow.Persist"):
        session.setting(setting, False)
    assert session.errors == []


def example(name):
    """With H3 Lean Text Encoder bypassed, since it refuses the noise that stands in for the encoder here."""
    workflow = json.loads((REPOSITORY / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))
    [encoder] = [node for node in workflow["nodes"] if node["type"] == "H3LeanTextEncoder"]
    assert {source for _, source, *_, kind in workflow["links"] if kind == "CLIP"} > {encoder["id"]}
    encoder["mode"] = BYPASSED
    return workflow


def videos(frontend):
    return set((frontend.server.log.parent / "output").glob("video/*.mp4"))


def test_the_examples_are_offered_as_templates(frontend):
    assert sorted(frontend.server.request("/workflow_templates")["h3lean"]) == [path.stem for path in EXAMPLES]
    folder = f"{frontend.server.url}/api/workflow_templates/h3lean"
    thumbnails = {frontend.page.request.get(f"{folder}/{path.stem}.jpg").body() for path in EXAMPLES}
    assert sum(each.startswith(b"\xff\xd8") for each in thumbnails) == len(EXAMPLES)
    assert [path.stem for path in EXAMPLES if "_" in path.stem] == []  # the frontend has no other title for them


@pytest.mark.parametrize("name", [path.stem for path in EXAMPLES if path.stem not in (*DRAFTS, FILM)])
def test_an_example_runs_and_shows_its_report_and_progress(frontend, name):
    if name == "FastH3 in 8 steps" and "BlockSparseAttention" not in frontend.server.request("/object_info"):
        pytest.skip("this ComfyUI does not load FastH3's gate")
    before, workflow = videos(frontend), example(name)
    frontend.open(workflow)
    assert frontend.missing_nodes() == []
    frontend.set_everywhere(**SMALL, attention="auto")  # int8 needs a GPU
    assert frontend.run() >= {"SamplerCustomAdvanced", "H3LeanDecodeVideo"}

    frontend.shown("39 frames").first.wait_for()
    report = frontend.widgets(MODEL_NODES.get(name, "H3LeanModel"))[REPORT]
    assert "256x256x39: 3 steps" in report
    assert ("sol at 15%" in report) == (name == "H3 long clip with sparse attention")
    assert ("vsa at 10%" in report) == (name == "FastH3 in 8 steps")
    frontend.shown("s a step").wait_for()
    saves = sum(node["type"] == "SaveVideo" for node in workflow["nodes"])
    assert [frames_of(path).shape for path in videos(frontend) - before] == [(39, 256, 256, 3)] * saves


def open_tiny(frontend, seed):
    frontend.open(example("H3 image to video"))
    frontend.set_everywhere(**TINY, noise_seed=seed)


def test_a_report_stays_with_its_tab_and_is_in_the_history(frontend):
    open_tiny(frontend, seed=101)
    own = frontend.tab()
    with frontend.run_held_back():
        open_tiny(frontend, seed=101)  # the same workflow, with the same ids
    assert frontend.outcome() == "success"
    assert REPORT not in frontend.widgets("H3LeanModel")

    frontend.switch_to(own)
    report = frontend.shown("64x64x39").inner_text()
    assert "s a step" not in json.dumps(frontend.page.evaluate("app.graphToPrompt()"))
    [entry] = frontend.server.request("/history?max_items=1").values()
    assert [report] in [list(each.values()) for each in entry["prompt"][3]["h3lean_texts"].values()]


def test_the_pages_way_of_queueing_is_not_replaced(frontend):
    assert not frontend.page.evaluate("[app, app.api].some(each => Object.hasOwn(each, 'queuePrompt'))")


def test_waiting_runs_and_a_reload_leave_each_report_with_its_tab(frontend):
    def check_reports():
        for tab, size in reversed(tabs.items()):
            frontend.switch_to(tab)
            frontend.shown(size).wait_for()
        assert "ComfyUI reused" in frontend.shown("64x64x39").inner_text()

    frontend.start("en")
    frontend.setting("Comfy.Workflow.Persist", True)
    tabs = {}
    with frontend.queue_held_up():
        open_tiny(frontend, seed=105)
        for crf in (23, 30):
            frontend.set_everywhere(crf=crf)
            frontend.press_run()
        tabs[frontend.tab()] = "64x64x39"
        open_tiny(frontend, seed=105)  # the same workflow, with the same ids
        frontend.set_everywhere(width=96)
        frontend.press_run()
        tabs[frontend.tab()] = "96x64x39"
    check_reports()
    frontend.reload()
    check_reports()

    open_tiny(frontend, seed=105)
    frontend.switch_to(frontend.tab())
    assert REPORT not in frontend.widgets("H3LeanModel")


def test_a_run_that_was_queued_before_a_reload_shows_its_report(frontend):
    frontend.setting("Comfy.Workflow.Persist", True)
    with frontend.queue_held_up():
        open_tiny(frontend, seed=106)
        frontend.set_everywhere(height=96)
        frontend.press_run()
        frontend.reload()
    frontend.shown("64x96x39").wait_for()


def test_a_report_is_that_of_the_result_in_use(frontend):
    open_tiny(frontend, seed=102)
    frontend.run()
    frontend.shown("64x64x39").wait_for()
    frontend.set_everywhere(crf=99)
    frontend.press_run(accepted=False)
    frontend.shown(re.compile("From the run before.*64x64x39", re.S)).wait_for()
    frontend.set_everywhere(crf=30)
    frontend.run()
    frontend.shown(re.compile("ComfyUI reused.*64x64x39", re.S)).wait_for()

    frontend.set_everywhere(budget_gib=0.01, width=1024, height=1024)
    frontend.press_run()
    assert "GiB" in frontend.outcome()
    frontend.shown("64x64x39").wait_for(state="hidden")


@pytest.mark.parametrize("nodes_2", [False, True], ids=["classic", "Nodes 2.0"])
def test_a_whole_report_shows_on_a_new_node_and_outside_its_subgraph(frontend, nodes_2):
    def is_whole(box):
        box.wait_for()
        return box.evaluate("box => box.scrollHeight <= box.clientHeight && box.clientWidth > 300")

    frontend.setting("Comfy.VueNodes.Enabled", nodes_2)
    open_tiny(frontend, seed=103 + nodes_2)
    frontend.page.evaluate(
        """() => {
            const [node] = app.graph.findNodesByType("H3LeanModel")
            node.setSize(LiteGraph.createNode(node.type).size)
            window.outer = app.graph.convertToSubgraph(new Set([node])).node
        }"""
    )
    frontend.run()
    assert is_whole(frontend.shown(re.compile(r"\[H3 Lean Model\].*64x64x39", re.S)))
    frontend.page.evaluate("app.canvas.openSubgraph(outer.subgraph, outer)")
    assert is_whole(frontend.shown(re.compile(r"^[^[]*64x64x39")))


def test_compare_and_barrier_show_their_results(frontend):
    frontend.build(
        {"type": "EmptyMiniMaxH3LatentAV", "widgets": {"width": 64, "height": 64, "length": 5}},
        {"type": "H3LeanBarrier", "links": [0]},
        {"type": "H3LeanCompare", "links": [0, 1]},
    )
    frontend.run()
    frontend.shown("GiB is free").wait_for()
    frontend.shown("video is empty in the reference").wait_for()


def test_a_saved_latent_is_picked_from_a_list_and_described(frontend):
    output = frontend.server.log.parent / "output"
    h3lean.save_latent(output / "镜头 & <b>" / "take.h3latent", torch.ones(1, 24, 2, 4, 6), segment=7)
    h3lean.save_latent(output / "newer.h3latent", torch.ones(1, 24, 7, 2, 2))
    (output / "other.safetensors").write_bytes(b"no latent")
    frontend.build({"type": "H3LeanLoadLatent"}, {"type": "H3LeanSaveLatent", "links": [0]})
    frontend.click_widget("H3LeanLoadLatent", "choose")
    rows = frontend.page.locator("dialog button")
    rows.first.wait_for()
    assert re.match(r"newer.h3latent\n32x32, 22 frames \(0.9 s\), silent, \w+ \d+, \d{4}", rows.first.inner_text())
    assert "other" not in str(rows.all_inner_texts())
    frontend.page.keyboard.type("96x64")
    rows.locator("visible=true").click()

    saved = frontend.page.evaluate("app.graph.findNodesByType('H3LeanLoadLatent')[0].serialize().widgets_values")
    assert saved == ["镜头 & <b>/take.h3latent", 1, 0]
    frontend.run()
    frontend.shown("Loaded 镜头 & <b>/take.h3latent 96x64, 5 frames").wait_for()


@pytest.mark.parametrize("typed", [0.25, 0.02])
def test_a_budget_is_kept_as_typed(frontend, typed):
    frontend.build({"type": "H3LeanModel"})
    frontend.click_widget("H3LeanModel", "budget_gib")
    frontend.page.locator(".graphdialog input").fill(str(typed))
    frontend.page.keyboard.press("Enter")
    assert frontend.widgets("H3LeanModel")["budget_gib"] == typed


def sound_of(path):
    with av.open(str(path)) as container:
        return torch.cat([torch.from_numpy(frame.to_ndarray()) for frame in container.decode(audio=0)], 1)


def run_afresh(frontend):
    """With nothing in ComfyUI's memory, as after a restart. Returns the new videos and the log."""
    frontend.server.request("/free", {"free_memory": True})
    frontend.server.unload()
    before, start = videos(frontend), frontend.server.log.stat().st_size
    frontend.run()
    return sorted(videos(frontend) - before), frontend.server.log.read_bytes()[start:].decode()


@pytest.mark.parametrize("name", DRAFTS)
def test_a_draft_is_refined_with_its_own_sound_and_made_once(frontend, name):
    workflow = example(name)
    learned = [node for node in workflow["nodes"] if "LatentUpscale" in node["type"]]
    for node in learned:
        node["mode"] = BYPASSED  # there is no miniature of that model
    frontend.open(workflow)
    if frontend.missing_nodes() == ["MiniMaxH3LatentUpscaleWithModel"]:
        frontend.page.keyboard.press("Escape")
        pytest.skip("this ComfyUI has no learned upscaler")
    frontend.set_everywhere(**TINY, prompt=name)
    (draft, refined), log = run_afresh(frontend)
    assert "probe: encoder loaded" in log
    assert frames_of(draft).shape == (39, 64, 64, 3)
    assert frames_of(refined).shape == ((39, 64, 64, 3) if learned else (39, 128, 128, 3))
    assert error(sound_of(refined), sound_of(draft)) < 0.05

    frontend.set_on("Refine", "noise", noise_seed=7)
    _, log = run_afresh(frontend)
    assert "probe: encoder loaded" not in log
    assert "Computed" not in log


def test_a_film_resumes_at_the_first_shot_that_changed(frontend):
    def sampled(log):
        return len(re.findall("Computed and stored", log))

    frontend.open(example(FILM))
    assert frontend.missing_nodes() == []
    frontend.set_everywhere(**TINY)
    [first], log = run_afresh(frontend)
    assert (len(frames_of(first)), sampled(log)) == (39 + 17 + 17, 3)
    frontend.shown(re.compile(r"\[Shot 1\].*\[Shot 2\].*\[Shot 3\]", re.S)).wait_for()

    frontend.set_on("Shot 2", "noise", noise_seed=7)
    [changed], log = run_afresh(frontend)
    assert sampled(log) == 2
    assert not torch.equal(frames_of(changed)[39:], frames_of(first)[39:])

    frontend.set_on("Shot 2", "noise", noise_seed=2)
    [back], log = run_afresh(frontend)
    assert sampled(log) == 0
    assert frontend.widgets("H3LeanCheckpoint")[REPORT] == "Read from disk."
    assert REPORT not in frontend.widgets("H3LeanModel")
    assert torch.equal(frames_of(back), frames_of(first))


def with_node(node_id, values, **more):
    """An example with that node in the place of ours."""
    workflow = example("H3 image to video")
    node = next(node for node in workflow["nodes"] if node["type"] == "H3LeanModel")
    node.update(type=node_id, widgets_values=values, properties={}, **more)
    return workflow


FIRST = {"chunk_tokens": 1024, "auto_halve_on_oom": False, "verbose": True, "mlp_chunk_tokens": 2048}
LAST = {"disable_dynamic_prefetch": "auto", "reuse_mlp_weights": False, "attention_backend": "sla_sm80+_all_int8"}


@pytest.mark.parametrize("middle", [[512], [512, 256]], ids=["eight", "nine"])
def test_star7s_values_open_in_their_widgets(frontend, middle):
    frontend.open(with_node(STAR7, [*FIRST.values(), *middle, *LAST.values()]))
    assert frontend.missing_nodes() == []
    assert frontend.widgets(STAR7) == {**FIRST, "qkv_chunk_tokens": 512, **LAST}


def test_star7s_seven_values_open_in_their_widgets(frontend):
    frontend.open(with_node(STAR7, [*FIRST.values(), *LAST.values()]))
    assert frontend.widgets(STAR7) == {**FIRST, "qkv_chunk_tokens": "", **LAST}


@pytest.mark.parametrize(
    "middle",
    [[True], [512, "实验功能已移除"], [512, 256, "auto"], ["off", 512], ["关闭", 512, 256]],
    ids=["seven", "eight", "nine", "eight in the schema's order", "nine in the schema's order"],
)
def test_each_layout_of_star7_runs_with_its_backend(frontend, middle):
    frontend.open(with_node(STAR7, [*FIRST.values(), *middle, True, "sla_sm75_all_int8"]))
    frontend.set_everywhere(**{**SMALL, "steps": 1}, noise_seed=len(videos(frontend)))
    frontend.run()
    assert "sla at 15%" in frontend.widgets(STAR7)[REPORT]


@pytest.mark.parametrize(
    ("node_id", "widgets"),
    [
        ("MiniMaxH3AttentionParallel", {"devices": "3", "min_sequence_length": 4096}),
        ("H3PinnedVAEDevice", {"device": "gpu:0"}),
        ("H3Pass1CheckpointSave", {"filename_prefix": "片/甲", "segment_index": 3, "frames": 243}),
        ("H3Pass1CheckpointLoad", {"filename_prefix": "片/甲", "segment_index": 3, "expected_frames": 243}),
    ],
)
def test_the_other_packs_values_open_in_their_widgets(frontend, node_id, widgets):
    node = {"id": 1, "type": node_id, "pos": [300, 300], "size": [400, 200], "widgets_values": [*widgets.values()]}
    frontend.open({"nodes": [node], "links": [], "version": 0.4, "last_node_id": 1, "last_link_id": 0})
    assert frontend.widgets(node_id) == widgets


@pytest.mark.parametrize(
    ("language", "title", "sentence"),
    [("zh", "H3 Lean 模型", "保持默认设置即可"), ("en", "H3 Lean Model", "leave the defaults")],
    ids=["zh", "en"],
)
def test_a_node_and_its_help_are_in_the_users_language(frontend, language, title, sentence):
    frontend.start(language)
    frontend.open(example("H3 image to video"))
    assert frontend.show_help("H3LeanModel") == title
    frontend.page.get_by_text(sentence).wait_for()


def test_every_text_of_a_stand_in_is_in_chinese(frontend):
    from h3lean.hosts.comfyui.nodes.replaced import REPLACED

    frontend.start("zh")
    texts = frontend.page.evaluate(
        """kinds => kinds.map(kind => LiteGraph.createNode(kind)).flatMap(node => [
            node.title,
            ...(node.widgets ?? []).map(widget => widget.label),
            ...Object.values(node.constructor.nodeData.inputs).map(input => input.tooltip),
        ])""",
        list(REPLACED),
    )
    assert [text for text in texts if not re.search("[一-鿿]", text)] == []
    frontend.open(with_node(STAR7, [*FIRST.values(), *LAST.values()]))
    frontend.show_help(STAR7)
    frontend.page.get_by_text("未安装此节点所属的节点包").first.wait_for()
    frontend.page.get_by_text("按 h3lean 中最接近的方式运行").first.wait_for()


def test_a_stand_ins_help_says_what_it_runs_as(frontend):
    frontend.start("en")
    frontend.open(with_node("MiniMaxH3AttentionParallel", ["auto", 1]))
    frontend.show_help("MiniMaxH3AttentionParallel")
    frontend.page.get_by_text("runs as H3 Lean Multi-GPU").first.wait_for()
