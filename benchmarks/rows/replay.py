"""Replay buffers: the rows of TorchRL's suite, cpprb, growth with the capacity, and memory."""

import io
import pickle
import statistics
import time
from functools import partial

from benchmarks.harness import LEVEL, ROLLICK, Measure, Row, both

BATCH = 256
UNIFORM, PRIORITIZED = "TensorDictReplayBuffer", "TensorDictPrioritizedReplayBuffer"
STORAGES = ["ListStorage", "LazyMemmapStorage", "LazyTensorStorage"]
SETUPS = [
    (kind, storage, sampler)
    for kind, sampler in [
        (UNIFORM, "RandomSampler"),
        (UNIFORM, "SamplerWithoutReplacement"),
        (PRIORITIZED, None),
    ]
    for storage in STORAGES
]
SLICE_SETUPS = [(UNIFORM, "LazyMemmapStorage", "sampler6"), (UNIFORM, "LazyTensorStorage", "sampler7")]


def pictures(size):
    import torch
    from tensordict import TensorDict

    pixels = torch.randint(256, (size, 3, 32, 32), dtype=torch.uint8)
    return TensorDict({"a": torch.randn(size, 5), "b": {"c": pixels}}, [size])


def new_buffer(lib, kind, storage, sampler, size):
    options = {"storage": getattr(lib.data, storage)(size), "batch_size": BATCH}
    if kind == PRIORITIZED:
        options |= {"alpha": 0.7, "beta": 0.5}
    elif sampler.startswith("sampler"):
        options["sampler"] = lib.data.SliceSampler(num_slices=8, traj_key="traj")
    else:
        options["sampler"] = getattr(lib.data, sampler)()
    return getattr(lib.data, kind)(**options)


def full_buffer(lib, kind, storage, sampler, size):
    import torch

    buffer, data = new_buffer(lib, kind, storage, sampler, size), pictures(size)
    if sampler in ("sampler6", "sampler7"):
        data["traj"] = torch.arange(size) // 123
    buffer.extend(data)
    return buffer


def sample(lib, *setup):
    return full_buffer(lib, *setup).sample


def iterate(lib, *setup):
    buffer = full_buffer(lib, *setup)
    return lambda: next(iter(buffer))


def populate(lib, *setup):
    data = pictures(setup[-1])

    def run():
        buffer = new_buffer(lib, *setup)
        buffer.extend(data)
        return len(buffer)

    return run


def is_batch_of_pictures(batch):
    return (
        batch["b", "c"].shape == (BATCH, 3, 32, 32)
        and batch["a"].std() > 0.8
        and batch["b", "c"].max() == 255
    )


def extend_and_sample(lib, size, compiled):
    import torch

    storage = lib.data.LazyTensorStorage(size, compilable=compiled)
    buffer, data = (
        lib.data.ReplayBuffer(storage=storage, batch_size=3, compilable=compiled),
        torch.rand(10_000, 1) + 1,
    )

    def step(data):
        buffer.extend(data)
        return buffer.sample()

    if compiled:
        torch.compiler.reset()
        step = torch.compile(step)
    return lambda: [step(data) for _ in range(100)][-1]


def frame():
    import torch

    return (torch.arange(4 * 84 * 84) % 251).to(torch.uint8).view(4, 84, 84)


def storage_bytestream(lib):
    import torch

    storage, data = lib.data.CompressedListStorage(1), frame()
    if lib.__name__ == "rollick":
        return lambda: storage.from_bytestream(storage.to_bytestream(data), data.shape, data.dtype)
    return lambda: torch.frombuffer(bytearray(storage.to_bytestream(data)), dtype=data.dtype).view(data.shape)


def other_bytestream(way):
    """Each way ends with a tensor that may be written to."""
    import safetensors.torch
    import torch

    data = frame()

    def from_raw(stream):
        return torch.frombuffer(bytearray(stream), dtype=data.dtype).view(data.shape)

    def through_torch_save():
        file = io.BytesIO()
        torch.save(data, file)
        return torch.load(io.BytesIO(file.getvalue()))

    return {
        "pickle": lambda: pickle.loads(pickle.dumps(data)),
        "torch.save": through_torch_save,
        "untyped_storage": lambda: from_raw(bytes(data.untyped_storage())),
        "numpy": lambda: from_raw(data.numpy().tobytes()),
        "safetensors": lambda: safetensors.torch.load(safetensors.torch.save({"0": data}))["0"],
    }[way]


def cheetah_steps(count):
    import torch
    from tensordict import TensorDict

    done = (torch.arange(1, count + 1) % 1000 == 0).unsqueeze(-1)
    following = {"observation": torch.rand(count, 17), "reward": torch.rand(count, 1), "done": done}
    return TensorDict(
        observation=torch.rand(count, 17), action=torch.rand(count, 6), next=following, batch_size=[count]
    )


def cheetah_buffer(lib, sampler, size):
    """Return a full buffer, and one round of its use: a sample, and with priorities an update too."""
    import torch

    samplers = {
        "random": lib.data.RandomSampler,
        "prioritized": partial(lib.data.PrioritizedSampler, size, 0.6, 0.4),
        "slices": partial(lib.data.SliceSampler, num_slices=8),
    }
    storage, steps = lib.data.LazyTensorStorage(size), cheetah_steps(10_000)
    buffer = lib.data.TensorDictReplayBuffer(storage=storage, sampler=samplers[sampler](), batch_size=BATCH)
    for _ in range(size // len(steps)):
        buffer.extend(steps)
    priorities = torch.rand(BATCH)

    def use():
        batch = buffer.sample()
        if sampler == "prioritized":
            buffer.update_priority(batch["index"], priorities)
        return batch["observation"]

    return buffer, use


def cheetah(lib, sampler):
    return cheetah_buffer(lib, sampler, 10**6)[1]


def cpprb_cheetah(sampler):
    import cpprb
    import numpy as np

    steps = {
        "_".join(key) if isinstance(key, tuple) else key: leaf.numpy()
        for key, leaf in cheetah_steps(10_000).items(True, True)
    }
    layout = {key: {"shape": leaf.shape[1:], "dtype": leaf.dtype} for key, leaf in steps.items()}
    buffer = (
        cpprb.ReplayBuffer(10**6, layout)
        if sampler == "random"
        else cpprb.PrioritizedReplayBuffer(10**6, layout, alpha=0.6)
    )
    for _ in range(100):
        buffer.add(**steps)
    priorities = np.random.default_rng(0).random(BATCH, np.float32)

    def sample_and_update():
        batch = buffer.sample(BATCH, beta=0.4)
        buffer.update_priorities(batch["indexes"], priorities)
        return batch["observation"]

    return sample_and_update if sampler == "prioritized" else lambda: buffer.sample(BATCH)["observation"]


def is_batch_of_observations(observations):
    return tuple(observations.shape) == (BATCH, 17) and 0.4 < observations.mean() < 0.6


def growth(sampler):
    """Return the most that ten times the capacity slows a round of writing 8 steps and sampling."""
    steps, sizes = cheetah_steps(8), (10**5, 10**6, 10**7)
    buffers, times = [cheetah_buffer(ROLLICK, sampler, size) for size in sizes], [[] for _ in sizes]
    for _ in range(9):
        for (buffer, use), taken in zip(buffers, times, strict=True):
            start = time.process_time()
            for _ in range(200):
                buffer.extend(steps)
                use()
            taken.append((time.process_time() - start) / 200 * 1e6)
    small, medium, large = map(statistics.median, times)
    return max(
        medium / small, large / medium
    ), f"{small:.0f}, {medium:.0f} and {large:.0f} µs at 10⁵, 10⁶ and 10⁷"


def memory(sampler):
    """Return the peak that NumPy and Python allocate, which is all of a buffer, over its items' bytes."""
    import tracemalloc

    cheetah_buffer(ROLLICK, sampler, 10**4)[1]()  # loads the kernels
    tracemalloc.start()
    buffer, use = cheetah_buffer(ROLLICK, sampler, 10**6)
    use()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (len(buffer) * cheetah_steps(1).bytes())


def suite_row(function, setup, size, target, check=is_batch_of_pictures):
    name = f"rb_{function.__name__}[{'-'.join(map(str, setup))}-{size}]"
    return Row(name, both(function, *setup, size), {"torchrl": target}, check=check, seconds=0.5)


def reading_row(function, setup):
    return suite_row(function, setup, *((4000, 3) if "ListStorage" in setup else (10_000, 5)))


ROWS = [
    *(reading_row(sample, setup) for setup in SETUPS + SLICE_SETUPS),
    *(reading_row(iterate, setup) for setup in SETUPS),
    *(suite_row(populate, setup, 400, 1.5, check=lambda size: size == 400) for setup in SETUPS),
    *(
        Row(
            f"rb_extend_sample[ReplayBuffer-LazyTensorStorage-RandomSampler-{size}-10000-100-{compiled}]",
            both(extend_and_sample, size, compiled),
            {"torchrl": 1 if compiled else 5},
            check=lambda batch: batch.shape == (3, 1) and batch.min() >= 1,
            suite="compiled" if compiled else "main",
            timeout=600,
        )
        for size in (10**4, 10**5, 10**6)
        for compiled in (True, False)
    ),
    *(
        Row(
            f"tensor_to_bytestream_speed[{way}]",
            both(storage_bytestream) | {"listed way": partial(other_bytestream, way)},
            {"torchrl": LEVEL, "listed way": LEVEL},
            check=lambda tensor: tensor.equal(frame()),
            seconds=0.3,
        )
        for way in ("pickle", "torch.save", "untyped_storage", "numpy", "safetensors")
    ),
    *(
        Row(
            name,
            both(cheetah, sampler) | {"cpprb": partial(cpprb_cheetah, sampler)},
            {"torchrl": 4, "cpprb": 1},
            check=is_batch_of_observations,
        )
        for name, sampler in [
            ("replay_sample", "random"),
            ("replay_prioritized_sample_update", "prioritized"),
        ]
    ),
    *(
        Measure(
            f"replay_{function.__name__}[{sampler}]",
            {"rollick": partial(function, sampler)},
            unit="×",
            at_most=limit,
        )
        for function, limit in [(growth, 1.5), (memory, 1.1)]
        for sampler in ("random", "prioritized", "slices")
    ),
]
