"""A generated video whose true masks are known."""

from collections.abc import Iterator

import numpy as np


def scene(
    frames: int = 300, height: int = 240, width: int = 320, seed: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (frame, true mask): discs that cross a noisy, textured ground from the first frame on.

    The light drifts, and drops suddenly halfway through.
    """
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width].astype(np.float32) / np.float32(height)
    phases = rng.uniform(0, 6, 3).astype(np.float32)
    ground = 120 + 30 * np.sin(5 * x[..., None] + phases) * np.cos(4 * y[..., None] - phases)
    ground += 12 * ((np.floor(8 * x) + np.floor(8 * y)) % 2)[..., None]
    colours = np.array([[230, 40, 40], [20, 30, 90], [250, 240, 170]])
    starts, speeds = (
        rng.random((3, 2)),
        rng.uniform(0.01, 0.025, (3, 2)) * rng.choice([-1, 1], (3, 2)),
    )
    for t in range(frames):
        image, mask = ground.copy(), np.zeros((height, width), bool)
        centres = np.abs((starts + t * speeds) % 2 - 1) * [1, width / height]  # they bounce
        for colour, (down, across) in zip(colours, centres, strict=True):
            disc = (y - down) ** 2 + (x - across) ** 2 < 0.1**2
            image[disc], mask = colour, mask | disc
        image *= (1 + 0.1 * np.sin(t / 40)) * (0.75 if t >= frames // 2 else 1)
        image += 3 * rng.standard_normal(image.shape, np.float32)
        yield image.clip(0, 255).astype(np.uint8), mask
