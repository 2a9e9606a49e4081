"""GIF and MP4 files, which imageio writes."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rollick._core.errors import import_extra
from rollick._core.saving.files import atomic_file

_FASTEST_GIF_RATE = 25  # viewers slow a faster GIF down


def check_video_file(file: Path) -> None:
    """Raise unless a video can be written under this name."""
    if file.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"A video's file name ends in .gif or .mp4, and {file.name!r} does not.")
    import_extra("imageio.v2", "video")
    if file.suffix.lower() == ".mp4":  # other packages bring imageio without it
        import_extra("imageio_ffmpeg", "video")


@contextlib.contextmanager
def video_writer(file: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds a picture of bytes, with any colours last. The file appears when the block ends."""
    check_video_file(file)
    imageio = import_extra("imageio.v2", "video")
    with atomic_file(file) as path:
        if file.suffix.lower() == ".gif":
            stride = math.ceil(fps / _FASTEST_GIF_RATE)
            keeps = itertools.cycle([True] + [False] * (stride - 1))
            with imageio.get_writer(path, duration=round(1000 * stride / fps, -1), loop=0) as writer:
                yield lambda picture: writer.append_data(_in_colour(picture)) if next(keeps) else None
        else:
            with imageio.get_writer(path, format="FFMPEG", fps=fps, macro_block_size=2) as writer:
                yield lambda picture: writer.append_data(_with_even_sides(_in_colour(picture)))


def write_video(file: Path, video: Tensor, fps: float) -> None:
    """Write ``[time, colours, height, width]``. The videos of a batch before those dimensions play side by side."""
    video = as_bytes(torch.as_tensor(video))
    if video.ndim < 4 or video.shape[-3] not in (1, 3, 4) or not video.numel():
        raise ValueError(
            f"A video has the shape [..., time, colours, height, width], not {list(video.shape)}."
        )
    with video_writer(file, fps) as write:
        for pictures in video.unbind(-4):
            write(tiled(pictures).permute(1, 2, 0).numpy())


def as_bytes(pictures: Tensor) -> Tensor:
    """Return pictures as bytes on the host. Floats run from 0 to 1, and whole numbers from 0 to 255."""
    pictures = pictures.detach().cpu()
    if pictures.dtype is torch.uint8:
        return pictures
    scaled = (pictures * 255).round() if pictures.is_floating_point() else pictures
    if ((scaled < 0) | (scaled > 255)).any():
        raise ValueError(
            f"These pictures run from {pictures.min():g} to {pictures.max():g}. Give floats from 0 to 1, or "
            "whole numbers from 0 to 255: record them before they are normalised."
        )
    return scaled.to(torch.uint8)


def tiled(pictures: Tensor) -> Tensor:
    """Lay out ``[..., colours, height, width]`` as one picture, in a grid that is about square."""
    pictures = pictures.reshape(-1, *pictures.shape[-3:])
    count, colours, height, width = pictures.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = torch.cat([pictures, pictures.new_zeros(rows * columns - count, colours, height, width)])
    grid = cells.reshape(rows, columns, colours, height, width).permute(2, 0, 3, 1, 4)
    return grid.reshape(colours, rows * height, columns * width)


def _in_colour(picture: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.broadcast_to(np.atleast_3d(picture)[..., :3], (*picture.shape[:2], 3)))


def _with_even_sides(picture: np.ndarray) -> np.ndarray:
    """Repeat the last row or column where H.264 needs it."""
    return np.pad(picture, [(0, side % 2) for side in picture.shape[:2]] + [(0, 0)], "edge")
