from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from ofwjax.background import media, scene

FRAMES = np.stack([frame for frame, _ in scene(60, 48, 64)])


def test_a_folder_of_mixed_images_in_natural_order(tmp_path):
    grey = FRAMES[0, :47, :63, 0] // 2
    images = {
        "frame1.png": Image.fromarray(grey),
        "Frame2.PNG": Image.fromarray(grey + 1).convert("RGBA"),
        "frame10.tif": Image.fromarray((grey + 2).astype(np.uint16) * 257),
        "frame100.png": Image.fromarray(grey + 3).convert("P"),
        "cover.png": Image.new("L", (5, 5)),
    }
    for name, image in images.items():
        image.save(tmp_path / name)
    for stray in "notes.txt", "Thumbs.db", "._frame3.png":
        (tmp_path / stray).write_text("stray")
    frames = np.stack(list(media.open_clip(tmp_path).frames))
    np.testing.assert_array_equal(
        frames, np.broadcast_to(grey[..., None] + np.arange(4)[:, None, None, None], frames.shape)
    )


def write_video(path, codec, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, Fraction(30000, 1001), width=64, height=48)
        for frame in FRAMES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.avi", "mpeg4", {}),
        ("a.mkv", "ffv1", {}),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
    ],
)
def test_a_whole_video_is_read_and_a_cut_one_names_its_frame(tmp_path, name, codec, options):
    path = tmp_path / name
    write_video(path, codec, **options)
    clip = media.open_clip(path)
    assert float(clip.rate) == pytest.approx(29.97, abs=0.01)
    assert np.abs(np.stack(list(clip.frames)) - FRAMES.astype(int)).mean() < 12

    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    kept = []
    with pytest.raises(ValueError) as caught:
        kept.extend(media.open_clip(path).frames)
    assert 10 < len(kept) < 60 and f"frame {len(kept) + 1}" in str(caught.value).lower()
