"""`ofwjax background`."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from tqdm.auto import tqdm
from typer import Argument, Option

from ofwjax._checks import check_range
from ofwjax._output import claim, staged
from ofwjax.background import Extractor, Score, media, scene, score
from ofwjax.background.extractor import Model, frames_per_chunk
from ofwjax.background.truth import true_masks
from ofwjax.runners.chunks import grouped

_OUTPUTS = ("background.png", "masks", "side_by_side.mp4")
_SCENE_FRAMES = 300
_REDRAW = 16  # frames between two pictures of the background, for the video


def background(
    out: Annotated[Path, Option(help="The folder for the background, the masks and the video.")],
    source: Annotated[
        Path | None,
        Argument(
            help="A video, a TIFF stack or a folder of images. Without it, a generated scene.",
            exists=True,
        ),
    ] = None,
    truth: Annotated[
        Path | None,
        Option(help="A folder of true masks, to score against.", exists=True, file_okay=False),
    ] = None,
    sensitivity: Annotated[
        float, Option(help="At 2, changes half as large are marked; at 0.5, only twice as large.")
    ] = 1.0,
    min_area: Annotated[
        int | None, Option(help="The pixels of the smallest object to mark.")
    ] = None,
    two_pass: Annotated[
        bool, Option("--two-pass", help="Learn the background from the whole file first.")
    ] = False,
    fraction: Annotated[float, Option(help="The share of the pixels to learn from.")] = 1.0,
    model: Annotated[
        Model, Option(help="'talk' is the paper's model, for reproduction.")
    ] = "robust",
    fps: Annotated[float, Option(help="The frame rate, where the input has none.")] = 25,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier output.")] = False,
) -> None:
    """Separate a fixed camera's video into its background and masks of what moves."""
    extractor = Extractor(
        sensitivity=sensitivity, min_area=min_area, fraction=fraction, model=model
    )
    check_range("fps", fps, 0.01, 1000)
    outputs = claim(out, _OUTPUTS, overwrite, source, truth)
    if two_pass and source and not (source.is_file() or source.is_dir()):
        raise ValueError(f"--two-pass reads its input twice, so save {source} to a file first.")
    clip, truths = _inputs(source, truth)
    if two_pass:
        extractor.preview(grouped(_readable(_inputs(source, None)[0]), frames_per_chunk))
    run = _Run(extractor, clip, truths, clip.rate or Fraction(fps))

    if not any(path.is_file() or any(path.glob("*")) for path in outputs):
        try:
            run.write(out)
        finally:  # with nothing to replace, the output of a run that fails midway is kept
            run.report(out)
        return
    try:
        with staged(out) as scratch:
            run.write(scratch)
    except OSError, ValueError:
        print(f"Kept the earlier output in {out}")
        raise
    new = set(itertools.islice(_mask_names(clip), run.done))
    for mask in (out / "masks").glob("*.png"):
        if mask.name not in new and _is_ours(mask):  # left from another clip
            mask.unlink()
    run.report(out)


def _readable(clip: media.Clip) -> Iterator[np.ndarray]:
    """The frames before any damage, which the second pass reports after it has written them."""
    with suppress(ValueError):
        yield from tqdm(clip.frames, "First pass", clip.length, unit=" frames", disable=None)


def _mask_names(clip: media.Clip) -> Iterator[str]:
    """Each frame's own name as a PNG, or else its number."""
    if not clip.paths:
        return (f"{number:06}.png" for number in itertools.count(1))
    stems_differ = len({path.stem.lower() for path in clip.paths}) == len(clip.paths)
    return (f"{path.stem if stems_differ else path.name}.png" for path in clip.paths)


def _is_ours(mask: Path) -> bool:
    """Whether this command wrote the file, which it shows by a tag or by a bare number."""
    with suppress(*media.READ_ERRORS), Image.open(mask) as image:
        is_numbered = mask.stem.isdecimal() and len(mask.stem) >= 6
        return is_numbered or image.info.get("Software") == "ofwjax"
    return False


@dataclass
class _Run:
    """One pass over a clip, and how far it has come."""

    extractor: Extractor
    clip: media.Clip
    truths: Iterator[np.ndarray | None]
    rate: Fraction
    done: int = 0
    scored: int = 0
    total: Score = field(default_factory=Score)
    latest: np.ndarray = field(init=False)  # the background
    began: float = field(default_factory=time.perf_counter)

    def write(self, out: Path) -> None:
        """Write the masks and the video as they come, and then the last background."""
        picture, folder, video = (out / name for name in _OUTPUTS)
        names, tag = _mask_names(self.clip), PngInfo()
        tag.add_text("Software", "ofwjax")
        with ExitStack() as stack:
            # `disable=None` shows the bar only on a terminal.
            bar = stack.enter_context(tqdm(total=self.clip.length, unit=" frames", disable=None))
            for frames, masks in self.extractor.stream(grouped(self.clip.frames, frames_per_chunk)):
                if -self.done % _REDRAW < len(masks):
                    self.latest = self.extractor.background
                if not self.done:  # a clip with no readable frame leaves nothing behind
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.callback(lambda: Image.fromarray(self.latest).save(picture))
                    writer = media.SideBySide(video, self.rate, *masks.shape[1:])
                    stack.enter_context(closing(writer))
                writer.write(frames, self.latest, masks)
                for mask in masks:
                    image = Image.fromarray(mask * np.uint8(255))
                    image.save(folder / next(names), compress_level=1, pnginfo=tag)
                    self.done += 1
                    if (true := next(self.truths, None)) is not None:
                        self.total = self.total.plus(score(mask, true))
                        self.scored += 1
                bar.update(len(masks))
            if self.done:
                self.latest = self.extractor.background

    def report(self, out: Path) -> None:
        """Print what was written, and its score."""
        if self.done:
            speed = self.done / (time.perf_counter() - self.began)
            names = ", ".join(_OUTPUTS)
            print(f"Wrote {names} to {out}: {self.done:,} frames, {speed:,.0f} a second")
        if self.scored:
            print(
                f"Scored {self.scored:,} frames\n"
                f"Precision {self.total.precision:.4f}, recall {self.total.recall:.4f}, "
                f"F-measure {self.total.f_measure:.4f}"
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

        masks = (truths.popleft() for _ in itertools.count())
        return media.Clip(generate(), _SCENE_FRAMES, None), masks

    clip = media.open_clip(source)
    return clip, true_masks(truth, clip) if truth else iter([])
