"""Whatever a state file or a manifest holds, reading it gives a result, or a refusal that names the file."""

import copy
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tensordict import TensorDict

from rollick._core.saving.files import open_saved, saving
from rollick._core.saving.states import load_state, save_state

STATE = {
    "plain": [None, 1.5, float("inf"), (1, "a"), b"ab", {1: 2}, torch.Size([2]), torch.int8, np.float32(1)],
    "arrays": [torch.ones(2**12), torch.ones(1).bfloat16(), np.arange(3), np.array(["a"]), np.array([{}])],
    "steps": TensorDict(
        {"agents": TensorDict({"x": torch.ones(2, 3)}, [2, 3]), "text": "a"}, [2], names=["t"]
    ),
}
ODD_VALUES = [None, True, -1, 0, 10**9, 10**30, 0.5, "", "0", "U", "..", "/", "a\0", "\ud800", "x" * 5000]
ODD_VALUES += [
    [],
    {},
    [[]],
    [10**9],
    [10**9, 0],
    [-1],
    ["a", "a"],
    [[1, 2], [3]],
    {"tensor": "0"},
    {"dict": 1},
]


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


def mutated_json(text, draw):
    tree = json.loads(text)
    for _ in range(draw.randint(1, 2)):
        (node, key), (other, other_key) = draw.choices(list(places(tree)), k=2)
        how = draw.randrange(5)
        if how == 0:
            del node[key]
        elif how == 1 and isinstance(node, dict):
            node[str(draw.choice(ODD_VALUES))] = node.pop(key)
        else:
            node[key] = copy.deepcopy(other[other_key] if how == 2 else draw.choice(ODD_VALUES))
        if not list(places(tree)):
            break
    return json.dumps(tree).encode()


def mutated(original, is_tensors, draw):
    end = 8 + int.from_bytes(original[:8], "little") if is_tensors else len(original)
    if draw.random() < 0.2:
        at = draw.randrange(end)
        return original[:at] + draw.choice([b"", draw.randbytes(1) + original[at + 1 :]])
    if not is_tensors:
        return mutated_json(original, draw)
    header = mutated_json(original[8:end], draw)
    return len(header).to_bytes(8, "little") + header + original[end:]


def fuzz(folder, rounds):
    with saving(folder, "note", 1) as data:
        save_state(data / "state", STATE)
    large = [
        b"[" * 10**5,
        b"[" * 900 + b"]" * 900,
        json.dumps([{"tensor": "2"}] * 10**5).encode(),
        json.dumps({"objects": ["x" * 10**5] + [""] * 10**5, "shape": [-1], "kind": "U"}).encode(),
    ]
    draw, outcomes = random.Random(0), set()
    for file in (folder / "manifest.json", data / "state.json", data / "state.safetensors"):
        original = file.read_bytes()
        mutations = [mutated(original, file.suffix == ".safetensors", draw) for _ in range(rounds)]
        for content in [*mutations, *large, "a pipe"]:
            file.unlink()
            os.mkfifo(file) if content == "a pipe" else file.write_bytes(content)
            try:
                open_saved(folder, "note", 1) if file.parent == folder else load_state(data / "state")
                outcomes.add("read")
            except (ValueError, FileNotFoundError) as error:
                assert str(folder) in str(error), content[:2000]
                outcomes.add("refused")
        file.unlink()
        file.write_bytes(original)
    assert outcomes == {"read", "refused"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_any_file_is_read_or_refused_within_a_cap_on_memory_and_time(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path, "400"], check=True, timeout=120)


if __name__ == "__main__":
    cap = psutil.Process().memory_info().vms + 2**29
    psutil.Process().rlimit(psutil.RLIMIT_AS, (cap, cap))
    fuzz(Path(sys.argv[1]), int(sys.argv[2]))
