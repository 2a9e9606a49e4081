"""Whatever a dump holds, loading it gives a buffer that works, or a refusal that changes nothing."""

import json
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from rollick.data import (
    CompressedListStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests._core.saving.test_fuzz import mutated_json
from tests.data.replay_buffers.steps import numbers_in, steps

PARTS = [
    (lambda: LazyTensorStorage(6), lambda: PrioritizedSampler(6, 0.5, 0.5)),
    (lambda: LazyTensorStorage(6, ndim=2), SamplerWithoutReplacement),
    (lambda: ListStorage(6), SamplerWithoutReplacement),
    (lambda: LazyTensorStorage(6), lambda: SliceSamplerWithoutReplacement(slice_len=2)),
    (lambda: CompressedListStorage(6), RandomSampler),
]


def filled(storage, sampler):
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=2)
    buffer.extend(steps([[1, 2], [3, 4]] if buffer.storage.ndim == 2 else [1, 2, 3, 4]))
    buffer.sample()
    return buffer


def write_torchrl_dump(folder):
    leaf = {"shape": [6, 2], "dtype": "torch.float32"}
    files = {
        "buffer_metadata.json": {},
        "writer/metadata.json": {"cursor": 4},
        "storage/storage_metadata.json": {"len": 4, "is_pytree": False, "metadata": {"a": leaf}},
        "storage/meta.json": {
            "a": leaf,
            "b": {"type": "TensorDict"},
            "c": {"type": "NonTensor"},
            "shape": [6],
        },
        "storage/b/meta.json": {"shape": [6]},
        "storage/c/meta.json": {"data": list("abcdef")},
    }
    for name, tree in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(tree))
    (folder / "storage" / "a.memmap").write_bytes(bytes(48))


def outcome(folder, parts):
    buffer = filled(*parts)
    before = numbers_in(buffer[:])
    try:
        buffer.loads(folder)
    except (ValueError, MemoryError) as error:
        assert str(folder) in str(error) + "".join(getattr(error, "__notes__", ())) or "max_size" in str(
            error
        )
        assert numbers_in(buffer[:]) == before
        buffer.sample()
        return "refused"
    if len(buffer):
        for _ in range(3):
            repr(buffer.sample(2))
    return "read"


def fuzz(folder, parts, rounds):
    draw, outcomes = random.Random(0), {outcome(folder, parts)}
    assert outcomes == {"read"}
    for file in sorted(folder.rglob("*.json")):
        original = file.read_bytes()
        for _ in range(rounds if file.name != "manifest.json" and original != b"{}" else 0):
            file.write_bytes(mutated_json(original, draw))
            try:
                outcomes.add(outcome(folder, parts))
            except BaseException as error:
                error.add_note(f"{file}: {file.read_bytes()[:3000]}")
                raise
        file.write_bytes(original)
    assert outcomes == {"read", "refused"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_any_dump_is_read_or_refused_within_a_cap_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path, "100"]
    subprocess.run(command, check=True, timeout=300, cwd=Path(__file__).parents[3])


if __name__ == "__main__":
    root, rounds = Path(sys.argv[1]), int(sys.argv[2])
    for number, parts in enumerate(PARTS):
        filled(*parts).dumps(root / str(number))
    write_torchrl_dump(root / "torchrl")
    torch.set_num_threads(1)
    cap = psutil.Process().memory_info().vms + 2**29
    psutil.Process().rlimit(psutil.RLIMIT_AS, (cap, cap))
    # Whoever edits a dump can write new checksums too.
    with mock.patch(
        "rollick.data.replay_buffers.dumps.open_saved", lambda folder, *_: folder / "rollick-data-1"
    ):
        for number, parts in enumerate(PARTS):
            fuzz(root / str(number), parts, rounds)
    fuzz(root / "torchrl", PARTS[0], rounds)
