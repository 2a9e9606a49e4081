import math
import os

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollick._core.saving.states import load_state, save_state, state_bytes


def round_trip(folder, state):
    save_state(folder / "state", state)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= state_bytes(state)
    return load_state(folder / "state")


def test_every_kind_of_value_comes_back_as_it_was(tmp_path):
    grid = torch.arange(6.0).view(2, 3)
    state = {
        "plain": [None, True, 2**130, -0.0, 0.1, "é", b"\x00\xff", b"", (1, (2,)), [], {}],
        "edges": (math.inf, -math.inf, math.nan),
        3: {("next", "done"): torch.tensor([True]), "dict": {"tensor": "not a tag"}},
        "views": [grid, grid, grid.T, grid[1], torch.empty(0, 2), torch.ones((), dtype=torch.bfloat16)],
        "arrays": [np.arange(3, dtype=np.uint32)[::-1], np.array(1.5), np.broadcast_to(1.0, (2,))],
        "scalars": [np.float64(0.5), np.int8(-3), np.bool_(True), np.uint64(2**63), np.str_("a")],
        "objects": [np.array([[{"a": [1]}], [None]], object), np.array(["ab", "c"])],
        "torch": [torch.Size([2]), torch.float16],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    assert repr(round_trip(tmp_path, state)) == repr(state)


def test_a_tensordict_keeps_its_groups_names_and_objects(tmp_path):
    agents = TensorDict({"x": torch.ones(2, 3, 1)}, [2, 3])
    loaded = round_trip(tmp_path, TensorDict({"agents": agents, "text": "hi"}, [2], names=["time"]))
    assert (loaded.names, loaded["agents"].batch_size, loaded[1]["text"]) == (["time"], (2, 3), "hi")
    assert torch.equal(loaded["agents", "x"], agents["x"])


def test_other_objects_are_refused_by_key_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match=r"the set at \['env'\]\[1\]\['seen'\]"):
        save_state(tmp_path / "state", {"env": [0, {"seen": {1}}]})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["state.json", "state.safetensors"])
def test_a_damaged_file_is_refused_by_name(tmp_path, name):
    save_state(tmp_path / "state", {"a": torch.ones(4)})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_state(tmp_path / "state")


def test_files_get_the_mode_that_the_umask_gives(tmp_path):
    earlier = os.umask(0o027)
    try:
        save_state(tmp_path / "state", {"a": torch.ones(4)})
    finally:
        os.umask(earlier)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o640, 0o640]
