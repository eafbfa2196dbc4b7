"""Real processes under torchrun. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

import h3lean

TESTS = Path(__file__).parents[1]


def torchrun(ranks, backend, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    paths = os.pathsep.join([str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **environment}
    process = subprocess.run([*command, __file__, backend], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("rank agrees") == ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_ranks_change_no_bit(ranks):
    torchrun(ranks, "gloo", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


@pytest.mark.gpu
@pytest.mark.skipif(not distributed.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_ranks_change_no_bit():
    torchrun(2, "nccl", NCCL_SOCKET_IFNAME="lo")


def test_without_a_process_group_the_error_says_how_to_start_one():
    from shards import int8_model, lean, run

    with pytest.raises(h3lean.UnsupportedError, match="torchrun"):
        run(lean(int8_model(), devices="distributed"))


def one_rank(backend):
    rank = int(os.environ["RANK"])
    if backend == "nccl":
        gpus = range(torch.cuda.device_count())
        torch.cuda.set_device(gpus[rank % len(gpus)])
        if len(gpus) == 1:  # NCCL lets ranks shard a card only if they seem to be on different machines
            os.environ["NCCL_HOSTID"] = f"machine-{rank}"
    distributed.init_process_group(backend, timeout=timedelta(seconds=120))
    from shards import CLIP, int8_model, lean, run, with_speeds
    from support import identical

    from h3lean.geometry import Clip
    from h3lean.parallel.worker import Worker

    model = int8_model()
    expected = run(lean(model))
    for split, speeds in (("heads", [1]), ("blocks", [1, 3])):
        with_speeds(pytest.MonkeyPatch(), *speeds)
        sharded = lean(model, devices="distributed", split=split, heads_per_group=2)
        assert identical(run(sharded), expected), sharded.h3lean.report
        shards = sharded.h3lean.run.record.plan.shards
        assert len(shards) == distributed.get_world_size()
        assert all(shard.tokens for shard in shards) == (split == "blocks")

    lowest = {"memory": "lowest", "sparse": h3lean.Sparse(steps="all", min_tokens=0)}
    watched, seen = lean(model, devices="distributed", split="blocks", **lowest), []
    for each in (watched, lean(model, **lowest)):
        each.transformer_blocks[0].register_forward_hook(lambda _, __, out: seen.append(out.clone()))
        run(each)
    assert torch.equal(*seen)

    noise = torch.randn(1, CLIP.video_tokens, 96, generator=torch.Generator().manual_seed(rank))
    with pytest.raises(h3lean.UnsupportedError, match="same seed"):
        run(sharded, hidden_states=noise.to(expected[0].device))
    with pytest.raises(h3lean.UnsupportedError, match="differ in their clip"):
        run(lean(model, devices="distributed"), Clip(64, 32 + 32 * rank, 5))
    with mock.patch.object(Worker, "project", side_effect=torch.OutOfMemoryError) as project:
        with pytest.raises(torch.OutOfMemoryError):
            run(sharded)
        assert project.call_count == 1  # a retry would fall out of step with the other ranks
    distributed.barrier()
    print("rank agrees", flush=True)
    os._exit(0)  # Gloo's threads can abort an interpreter that is shutting down


if __name__ == "__main__":
    one_rank(sys.argv[1])
