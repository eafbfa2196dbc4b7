"""A real ComfyUI server on this machine, with h3lean and the probe nodes as its only packs."""

from __future__ import annotations

import itertools
import json
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from h3lean.bench import synthetic
from h3lean.geometry import Clip

REPOSITORY = Path(__file__).parents[1]
RUNS = itertools.count()
BYPASS = "LoraLoaderBypassModelOnly"

Patch = tuple[str, dict[str, Any]]  # a node from MODEL to MODEL, and its other inputs


def lean(**widgets: Any) -> list[Patch]:
    """A benchmark repeats its prompts, and must time no replay."""
    return [("H3LeanModel", {"attention": "auto", "memory": "auto", "resume": False, **widgets})]


INT8_BACKEND: list[Patch] = [("ModelAttentionBackend", {"attention": "comfy kitchen attention"})]
CUDNN: list[Patch] = [("ProbeCudnn", {})]


def sparse_node(method: str, percent: int = 0) -> list[Patch]:
    """ComfyUI's own, after the backend node as in the templates."""
    amount = {"selection.keep_percent": percent} if percent else {"selection.tau": 1.3}
    window = {"start_percent": 0.0, "end_percent": 1.0, "dense_blocks": "", "min_tokens": 12288}
    usual = {"extra_tokens": 256, "sink_conditioning": "exact_kv_and_rows", "verbose": False}
    return [*INT8_BACKEND, ("BlockSparseAttention", {"selection": method, **amount, **window, **usual})]


def lora(name: str, loader: str = "LoraLoaderModelOnly") -> list[Patch]:
    return [(loader, {"lora_name": f"{name}.safetensors", "strength_model": 1.0})]


def write_model(base: Path, folder: str, name: str, tensors: dict[str, Any]) -> None:
    (base / "models" / folder).mkdir(parents=True, exist_ok=True)
    stored = {key: tensor.cpu().contiguous() for key, tensor in synthetic.as_stored(tensors).items()}
    save_file(stored, base / "models" / folder / f"{name}.safetensors")


class Graph(dict[str, Any]):
    """A prompt in the format of ComfyUI's API."""

    def add(self, kind: str, node_id: str | None = None, /, **inputs: Any) -> list[Any]:
        """A link to the new node's first output."""
        node_id = node_id or str(len(self))
        self[node_id] = {"class_type": kind, "inputs": inputs}
        return [node_id, 0]

    def empty(self, clip: Clip) -> list[Any]:
        return self.add("EmptyMiniMaxH3LatentAV", width=clip.width, height=clip.height, length=max(5, clip.frames))

    def sample(
        self,
        model: str,
        patches: Sequence[Patch],
        latent: Any,
        steps: int,
        out_of_memory_at: int = 0,
        scene: str = "text",
        conditioning: Any = None,
    ) -> list[Any]:
        """Never served from ComfyUI's cache."""
        add = self.add
        patched = add("UNETLoader", unet_name=f"{model}.safetensors", weight_dtype="default")
        for kind, inputs in patches:
            patched = add(kind, model=patched, **inputs)
        probed = add("ProbeInputs", model=patched, out_of_memory_at=out_of_memory_at, run=next(RUNS), scene=scene)
        return add(
            "SamplerCustomAdvanced",
            noise=add("RandomNoise", noise_seed=0),
            guider=add("BasicGuider", model=probed, conditioning=conditioning or [probed[0], 1]),
            sampler=add("KSamplerSelect", sampler_name="res_multistep"),
            sigmas=add("BasicScheduler", model=probed, scheduler="simple", steps=steps, denoise=1.0),
            latent_image=latent,
        )


class Excerpt:
    """Of a server's log."""

    text = ""

    def count(self, words: str) -> int:
        return self.text.lower().count(words)

    def found(self, pattern: str) -> Any:
        """The last match, if any."""
        return [None, *re.findall(pattern, self.text)][-1]


class Server:
    def __init__(self, port: int, log: Path) -> None:
        self.url, self.log = f"http://127.0.0.1:{port}", log

    @contextmanager
    def logging(self) -> Iterator[Excerpt]:
        """Afterwards, the excerpt holds what was logged meanwhile."""
        start, excerpt = self.log.stat().st_size, Excerpt()
        yield excerpt
        excerpt.text = self.log.read_bytes()[start:].decode()

    def request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(self.url + path, data, timeout=60) as response:
            return json.loads(response.read() or "null")

    def submit(self, model: str, patches: Sequence[Patch], clip: Clip, steps: int, out_of_memory_at: int = 0) -> str:
        graph = Graph()
        graph.add("ProbeResult", samples=graph.sample(model, patches, graph.empty(clip), steps, out_of_memory_at))
        return self.queue(graph)

    def queue(self, graph: dict[str, Any]) -> str:
        return self.request("/prompt", {"prompt": graph})["prompt_id"]

    def unload(self) -> None:
        """Waits for a prompt, since the server frees its models between two."""
        self.request("/free", {"unload_models": True})
        for _ in range(2):
            self.run({"0": {"class_type": "PreviewAny", "inputs": {"source": next(RUNS)}}})

    def run(self, graph: dict[str, Any]) -> dict[str, Any]:
        """The nodes' outputs by id, or the error under `failed`."""
        try:
            return self._outputs(self.queue(graph))
        except urllib.error.HTTPError as refusal:
            return {"failed": json.dumps(json.load(refusal), ensure_ascii=False)}

    def wait(self, prompt: str) -> dict[str, Any]:
        """The probe's result, or the last status message under `failed`."""
        outputs = self._outputs(prompt)
        return outputs if "failed" in outputs else next(each["result"][0] for each in outputs.values())

    def _outputs(self, prompt: str, seconds: int = 600) -> dict[str, Any]:
        for _ in range(20 * seconds):
            if entry := self.request(f"/history/{prompt}").get(prompt):
                if entry["status"]["status_str"] == "success":
                    return entry["outputs"]
                kind, details = entry["status"]["messages"][-1]
                return {"failed": details.get("exception_message", kind)}
            time.sleep(0.05)
        raise TimeoutError(self.log.read_text(encoding="utf-8"))

    def sample(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.wait(self.submit(*args, **kwargs))


@contextmanager
def serve(comfyui: Path, base: Path, *flags: str) -> Iterator[Server]:
    pack = base / "custom_nodes" / "h3lean v0.1 (副本)"  # Triton must cope with whatever the folder is called
    shutil.copytree(REPOSITORY / "h3lean", pack / "h3lean", dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "__init__.py", pack)
    shutil.copytree(REPOSITORY / "benchmarks" / "probe_nodes", pack.with_name("probe"), dirs_exist_ok=True)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    (base / "front").mkdir(exist_ok=True)
    command = [sys.executable, comfyui / "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", base, "--front-end-root", base / "front", "--database-url", "sqlite:///:memory:"]
    command += flags if torch.cuda.is_available() else ["--cpu", *flags]
    server = Server(port, base / "server.log")
    with server.log.open("wb") as log, subprocess.Popen(command, cwd=base, stdout=log, stderr=log) as process:
        try:
            for _ in range(600):
                with suppress(OSError):
                    server.request("/queue")
                    break
                if process.poll() is not None:
                    raise RuntimeError(server.log.read_text(encoding="utf-8"))
                time.sleep(0.2)
            yield server
        finally:
            process.kill()
