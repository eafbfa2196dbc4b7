"""The pack in a real server, loaded from `custom_nodes`. On a GPU that runs with dynamic VRAM."""

import asyncio
import re
import shutil

import pytest
import torch
from support import CLIP, CUT, error, frames_of, miniature

from benchmarks.comfy_server import serve, write_model
from benchmarks.decode_server import graph
from h3lean.bench import synthetic, synthetic_vae
from h3lean.geometry import Clip

LEAN = ("H3LeanModel", {"attention": "auto", "memory": "auto"})


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    base = tmp_path_factory.mktemp("server")
    write_model(base, "diffusion_models", "mini", miniature("int8"))
    write_model(base, "loras", "lora", synthetic.lora(miniature(), synthetic.LINEARS))
    write_model(base, "vae", "int8", synthetic_vae.video_vae(synthetic_vae.MINIATURE))
    write_model(base, "vae", "audio", synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO))
    with serve(comfyui, base) as server:
        yield server


def values(result):
    assert "failed" not in result, result
    return torch.tensor(result["sample"])


def test_the_pack_registers_its_nodes(server):
    nodes = server.request("/object_info")
    assert [*nodes["H3LeanModel"]["input"]["required"]] == ["model", "attention", "memory"]
    assert nodes["H3LeanSparse"]["input"]["required"]["density"][1]["default"] == 0.15


@pytest.mark.hopper
def test_nodes_say_that_kernels_are_loading(comfyui, server):
    import aiohttp

    async def texts(fresh):
        async with aiohttp.ClientSession() as session, session.ws_connect(fresh.url + "/ws?clientId=page") as socket:
            await socket.receive()  # the server knows the page now
            await asyncio.to_thread(fresh.request, "/prompt", {"prompt": nodes, "client_id": "page"})
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT and (event := message.json())["type"] == "h3lean_texts":
                    yield nodes[event["data"]["node"]]["class_type"], event["data"]["text"]

    async def first_two(fresh):
        found = {}
        async for node, text in texts(fresh):
            if kind := re.match(r"Loading the Hopper (\w+) kernels", text):
                found[kind[1]] = node
            if len(found) == 2:
                break
        return found

    nodes, base = graph(CLIP, "file", "mini", "int8"), server.log.parent / "fresh"
    shutil.copytree(server.log.parent / "models", base / "models")
    with serve(comfyui, base) as fresh:
        found = asyncio.run(asyncio.wait_for(first_two(fresh), 120))
    assert found == {"model": "H3LeanModel", "VAE": "H3LeanDecodeVideo"}


def test_sampling_with_a_lora_matches_stock(server):
    lora = ("LoraLoaderModelOnly", {"lora_name": "lora.safetensors", "strength_model": 1.0})
    stock = values(server.sample("mini", [lora], CLIP, 1))
    assert error(values(server.sample("mini", [("H3LeanModel", {**LEAN[1], **CUT}), lora], CLIP, 1)), stock) < 0.05
    assert "h3lean: 540 tokens" in server.log.read_text(encoding="utf-8")


def test_out_of_memory_is_survived_with_the_same_result(server):
    undisturbed, disturbed = (server.sample("mini", [LEAN], CLIP, 1, out_of_memory_at=call) for call in (0, 1))
    assert torch.equal(values(disturbed), values(undisturbed))
    assert "repeating the step" in server.log.read_text(encoding="utf-8")


def test_a_refusal_reaches_the_user(server):
    result = server.sample("mini", [("H3LeanModel", {**LEAN[1], "budget_gib": 0.25})], Clip(1920, 1088, 362), 1)
    assert "frames at 1920x1088" in result["failed"]


def test_a_sample_is_decoded_into_a_saved_video(server):
    saved = next(iter(server.run(graph(CLIP, "file", "mini", "int8")).values()))["images"][0]
    assert frames_of(server.log.parent / "output" / saved["filename"]).shape == (22, 160, 192, 3)


@pytest.mark.parametrize("ending", ["lean", "barrier"])
def test_the_stock_decode_nodes_follow_ours(server, ending):
    logged = len(server.log.read_text(encoding="utf-8"))
    assert "failed" not in server.run(graph(Clip(320, 96, 5), ending, "mini", "int8"))  # two tiles
    assert {"lean": "decoding tiles", "barrier": "released"}[ending] in server.log.read_text(encoding="utf-8")[logged:]


@pytest.mark.gpu
def test_a_streamed_vae_is_loaded_once_for_each_decode(server):
    for _ in range(2):
        logged = len(server.log.read_text(encoding="utf-8"))
        assert "failed" not in server.run(graph(CLIP, "lean", "mini", "int8"))
    assert server.log.read_text(encoding="utf-8")[logged:].count("VAE prepared for dynamic VRAM") == 2  # video, audio
