"""What the store's tests run in processes of their own, to kill them or to cap them."""

import itertools
import json
import random
import resource
from pathlib import Path

import torch

import h3lean

SHAPE = (1, 24, 37, 24, 24)


def save_constant(path, value):
    h3lean.save_latent(path, torch.full(SHAPE, float(value)), torch.full((1, 32, 2, 207), float(value)))


def save_for_ever(path, first, started):
    for value in itertools.count(first):
        save_constant(path, value)
        started.set()


def save_on_a_full_disk(path, room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        save_constant(path, 2)
    except h3lean.CheckpointError as error:
        assert f"{path} was not saved" in str(error)
    else:
        raise AssertionError("it fitted")


def fuzz(original, path, rounds):
    """A mutant is refused by name or, where a checksum guards it, loads unchanged."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    torch.set_num_threads(1)
    expected, data, chance = h3lean.load_latent(original), original.read_bytes(), random.Random(0)
    refused = 0
    for _ in range(rounds):
        path.write_bytes(chance.choice([flipped, truncated, spliced, misdescribed])(data, chance))
        try:
            loaded = h3lean.load_latent(path)
        except h3lean.CheckpointError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            if expected.verified:
                assert loaded.tensors.keys() == expected.tensors.keys()
                assert all(torch.equal(loaded.tensors[name], tensor) for name, tensor in expected.tensors.items())
    assert refused > rounds / 2


def flipped(data, chance):
    mutant = bytearray(data)
    mutant[chance.randrange(chance.choice([8, 1000, len(data)]))] ^= 1 << chance.randrange(8)
    return mutant


def truncated(data, chance):
    return data[: chance.randrange(chance.choice([16, 1000, len(data)]))]


def spliced(data, chance):
    start = chance.randrange(1000)
    return data[:start] + chance.randbytes(chance.randrange(9)) + data[start + chance.randrange(9) :]


def misdescribed(data, chance):
    """A header that parses, and lies."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    entry = header[chance.choice(list(header))]
    lies = [None, -1, 2**63, "", "[]", "[" * 50_000, [], [0], [2**40] * 3, [0, 2**62], [4], [2], {}]
    entry[chance.choice(list(entry))] = chance.choice([*lies, "BF16", "I16", "U16", "U32", "F32", "F8_E4M3", "BOOL"])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]
