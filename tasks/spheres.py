"""`spheres`: generated volumes, each a ball in noise, labelled voxel by voxel."""

import functools

import numpy as np
import seqio

from meshtrain.data.seqio.tasks import example_task

_SIZE = 16


def volumes(count: int, seed: int) -> list[dict[str, np.ndarray]]:
    """Examples whose `label` is 1 inside a random ball, and whose `image` is that plus noise."""
    rng = np.random.default_rng(seed)
    coordinates = np.indices((_SIZE, _SIZE, _SIZE))  # [3, size, size, size]
    examples = []
    for _ in range(count):
        centre = rng.uniform(4, _SIZE - 4, (3, 1, 1, 1))
        radius = rng.uniform(3, 6)
        inside = np.linalg.norm(coordinates - centre, axis=0) < radius  # [size, size, size]
        image = np.where(inside, 1.0, 0.0) + rng.normal(size=inside.shape)
        examples.append({"image": image.astype(np.float32), "label": inside.astype(np.int32)})
    return examples


_splits = {
    "train": functools.partial(volumes, 512, seed=0),
    "validation": functools.partial(volumes, 32, seed=1),
}
seqio.TaskRegistry.add_provider("spheres", example_task("spheres", _splits))
