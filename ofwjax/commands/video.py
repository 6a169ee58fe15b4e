"""`ofwjax background`."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from tqdm.auto import tqdm
from typer import Argument, Option

from ofwjax._checks import check_range
from ofwjax._output import claim
from ofwjax.background import Extractor, Score, media, scene, score
from ofwjax.background.extractor import Model, frames_per_chunk
from ofwjax.runners.chunks import grouped

_OUTPUTS = ("background.png", "masks", "side_by_side.mp4")
_SCENE_FRAMES = 300


def background(
    out: Annotated[Path, Option(help="The folder for the background, the masks and the video.")],
    source: Annotated[
        Path | None,
        Argument(
            help="A video, or a folder of images. Without it, a generated scene.", exists=True
        ),
    ] = None,
    truth: Annotated[
        Path | None,
        Option(help="A folder of true masks, to score against.", exists=True, file_okay=False),
    ] = None,
    fraction: Annotated[float, Option(help="The share of the pixels to learn from.")] = 1.0,
    model: Annotated[
        Model, Option(help="'talk' is the paper's model, for reproduction.")
    ] = "robust",
    fps: Annotated[float, Option(help="The frame rate, where the input has none.")] = 25,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Separate a fixed camera's video into its background and masks of what moves."""
    extractor = Extractor(fraction=fraction, model=model)
    check_range("fps", fps, 0.01, 1000)
    picture, folder, video = outputs = claim(out, _OUTPUTS, overwrite)
    if {path.resolve() for path in (source, truth) if path} & {path.resolve() for path in outputs}:
        raise ValueError("The output would replace the input. Choose another folder.")
    clip, truths = _inputs(source, truth)

    done, total, began = 0, Score(), time.perf_counter()
    try:
        with ExitStack() as stack:
            bar = stack.enter_context(tqdm(total=clip.length, unit=" frames"))
            for frames, masks in extractor.stream(grouped(clip.frames, frames_per_chunk)):
                if not done:  # earlier output goes only once there is new output
                    folder.mkdir(parents=True, exist_ok=True)
                    for stale in folder.glob("[0-9]" * 6 + "*.png"):
                        stale.unlink()
                    writer = media.SideBySide(video, clip.rate or Fraction(fps), *masks.shape[1:])
                    stack.enter_context(closing(writer))
                latest = extractor.background
                writer.write(frames, latest, masks)
                for mask in masks:
                    done += 1
                    Image.fromarray(mask * np.uint8(255)).save(
                        folder / f"{done:06}.png", compress_level=1
                    )
                    if (true := next(truths, None)) is not None:
                        total = total.plus(score(mask, true))
                bar.update(len(masks))
    finally:
        if done:
            Image.fromarray(latest).save(picture)
            rate = done / (time.perf_counter() - began)
            print(f"Wrote {', '.join(_OUTPUTS)} to {out}: {done:,} frames, {rate:,.0f} a second")
            if truth or not source:
                print(
                    f"Precision {total.precision:.4f}, recall {total.recall:.4f}, "
                    f"F-measure {total.f_measure:.4f}"
                )


def _inputs(
    source: Path | None, truth: Path | None
) -> tuple[media.Clip, Iterator[np.ndarray | None]]:
    """The clip, and each frame's true mask where it has one."""
    if source is None:
        if truth:
            raise ValueError("--truth needs the video or folder that it belongs to.")
        truths = deque[np.ndarray]()

        def generate() -> Iterator[np.ndarray]:
            for frame, mask in scene(_SCENE_FRAMES):
                truths.append(mask)
                yield frame

        return media.Clip(generate(), _SCENE_FRAMES, None), (
            truths.popleft() for _ in itertools.count()
        )

    clip = media.open_clip(source)
    paths: list[Path | None] = list(media.image_paths(truth)) if truth else []
    if paths and len(paths) != (clip.length or len(paths)):  # truth for some frames: go by number
        by_number = {media.number_of(path): path for path in paths if path}
        numbers = (
            map(media.number_of, clip.paths) if clip.paths else range(1, (clip.length or 0) + 1)
        )
        matched = [by_number.get(number) for number in numbers]
        if not any(matched) or None in by_number:
            raise ValueError(f"{truth} has {len(paths)} masks, whose numbers match no frame.")
        paths = matched
    return clip, (media.read_image(path, "L", "The true mask") if path else None for path in paths)
