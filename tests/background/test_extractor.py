import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from ofwjax.background import Extractor, clean_up, extract, media, scene, score
from ofwjax.background.truth import true_masks

SIZE = 72, 96
FRAMES, TRUTH = map(np.stack, zip(*scene(200, *SIZE), strict=True))


def moving_square(ground, frames=240, contrast=70, noise=2, seed=0):
    """A bright square that crosses `ground(t)`, and its masks."""
    rng, masks = np.random.default_rng(seed), np.zeros((frames, *SIZE), bool)
    for t in range(frames):
        left = abs(2 * t % 160 - 80)
        masks[t, 30:46, left : left + 16] = True
    video = np.stack([ground(t) for t in range(frames)]) + contrast * masks[..., None]
    return (video + noise * rng.normal(size=video.shape)).clip(0, 255).astype(np.uint8), masks


TEXTURE = 100 + ndimage.gaussian_filter(
    np.random.default_rng(1).normal(0, 200, (*SIZE, 3)), (2, 2, 0)
)
RAMP = np.linspace(0, 1, SIZE[1])[:, None]
LEAVES = (np.arange(SIZE[0]) < 20)[:, None, None]
GROUNDS = {
    "still": lambda t: TEXTURE,
    "flat": lambda t: np.full_like(TEXTURE, 90),
    "a sudden gain": lambda t: TEXTURE * (1 if t < 150 else 0.6),
    "a sudden offset": lambda t: TEXTURE + (0 if t < 150 else 40),
    "a light on one side": lambda t: TEXTURE + 0.3 * t * RAMP,
    "a changing colour": lambda t: TEXTURE * [1 + t / 600, 1, 1 - t / 600],
    "from black": lambda t: TEXTURE * (t >= 5),
    "one black frame": lambda t: TEXTURE * (t >= 1),
    "a fade-in": lambda t: TEXTURE * min(t / 40, 1),
    "noisy leaves": lambda t: (
        TEXTURE + LEAVES * np.random.default_rng(t).normal(0, 25, TEXTURE.shape)
    ),
    "a cut": lambda t: TEXTURE if t < 40 else TEXTURE[::-1, ::-1],
    "a shaking camera": lambda t: np.roll(
        TEXTURE, np.random.default_rng(t).integers(-3, 4, 2) * (t < 239), (0, 1)
    ),
    "a parked object leaves": lambda t: TEXTURE + 80 * LEAVES * (RAMP < 0.3) * (t < 20),
}


@pytest.mark.slow(every=3)
@pytest.mark.parametrize("name", GROUNDS)
def test_it_follows_the_scene_from_a_first_frame_that_holds_the_object(name):
    frames, truth = moving_square(GROUNDS[name])
    masks, background = extract(frames)
    assert score(masks[100:], truth[100:]).f_measure > 0.93
    assert np.median(np.abs(background - GROUNDS[name](239))) < 4


@pytest.mark.parametrize(("contrast", "noise"), [(25, 2), (100, 15)])
def test_the_threshold_follows_the_noise(contrast, noise):
    frames, truth = moving_square(GROUNDS["still"], contrast=contrast, noise=noise)
    assert score(extract(frames).masks[100:], truth[100:]).f_measure > 0.93


def standing(start, stop, frames=700):
    """A box that stands in the scene for some frames."""
    masks = np.zeros((frames, *SIZE), bool)
    masks[start:stop, 20:60, 30:50] = True
    video = np.where(masks[..., None], [200, 40, 40], TEXTURE)
    video += np.random.default_rng(0).normal(0, 2, video.shape)
    return np.uint8(video.clip(0, 255)), masks


def test_an_object_that_stops_stays_marked_and_one_that_leaves_has_no_ghost():
    frames, truth = standing(50, 700)
    assert score(extract(frames).masks[-1], truth[-1]).f_measure > 0.93
    masks, background = extract(standing(0, 100, 130)[0])
    assert not masks[-1].any() and np.abs(background - TEXTURE.clip(0, 255)).max() < 15


def test_two_passes_find_what_stands_for_most_of_a_clip_from_its_first_frame():
    frames, truth = standing(0, 140, 200)
    assert score(extract(frames, two_pass=True).masks, truth).f_measure > 0.93


def test_the_patterns_follow_a_lamp_that_lights_half_of_the_scene():
    lamp = lambda t: TEXTURE + min(t / 5, 32) * np.sin(t / 3) * RAMP**2  # noqa: E731
    frames, truth = moving_square(lamp, frames=400)
    masks, background = extract(frames)
    assert score(masks[300:], truth[300:]).f_measure > 0.93
    assert np.abs(background - lamp(399)).mean() < 2 < np.std(lamp(399) - TEXTURE)


def test_small_objects_can_be_left_out():
    frames, truth = moving_square(GROUNDS["still"], frames=64)
    frames[40:, 4:12, 4:12] = 255
    masks = extract(frames).masks
    assert masks[-1, 8, 8]
    masks[40:, :16] = False
    np.testing.assert_array_equal(extract(frames, min_area=100).masks[40:], masks[40:])
    assert score(masks[40:], truth[40:]).recall > 0.9


@pytest.mark.slow
def test_the_sensitivity_decides_on_a_faint_object():
    frames, truth = moving_square(GROUNDS["still"], contrast=9, noise=1)
    assert not extract(frames).masks[100:].any()
    assert score(extract(frames, sensitivity=2).masks[100:], truth[100:]).f_measure > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (483, 645)])
def test_frames_of_any_size_keep_their_shape_and_their_detail(shape):
    ground = np.random.default_rng(0).integers(60, 120, (*shape, 3), np.uint8)
    frames = np.stack([ground] * 40)
    frames[:8, 100:180, 200:300] = frames[-1, 300:340, 100:140] = 250
    masks, background = extract(frames)
    assert np.count_nonzero(masks[-1] != (frames[-1, ..., 0] == 250)) < 400
    assert np.abs(background - np.int16(ground)).mean() < 1


@pytest.mark.slow
def test_masks_are_causal_and_the_same_however_frames_arrive():
    whole, extractor = extract(FRAMES), Extractor()
    parts = [extractor.push_chunk(FRAMES[:70]), [extractor.push(f) for f in FRAMES[70:90]]]
    parts += [masks for _, masks in extractor.stream(np.split(FRAMES[90:], [0, 3, 50]))]
    np.testing.assert_array_equal(np.concatenate(parts), whole.masks)
    np.testing.assert_array_equal(extractor.background, whole.background)


@pytest.mark.slow
def test_grey_frames_and_sampled_pixels():
    masks, background = extract(FRAMES[..., 0], fraction=0.25)
    assert background.shape == SIZE and score(masks[100:], TRUTH[100:]).f_measure > 0.9


def test_the_papers_picture_is_brightened():
    frames = np.tile(np.uint8(120) * (np.random.default_rng(0).random(SIZE) < 0.5), (300, 1, 1))
    assert extract(frames, model="talk").background.mean() == pytest.approx(60, rel=0.1)


@pytest.mark.slow
def test_bad_frames_are_explained():
    with pytest.raises(TypeError, match="integers or floats"):
        extract(FRAMES[:2] * 1j)
    with pytest.raises(ValueError, match="must be"):
        extract(np.zeros((2, 8, 8, 4), np.uint8))
    with pytest.raises(ValueError, match="no background"):
        extract(FRAMES[:0])
    for bad in {"sensitivity": 0}, {"min_area": 0}, {"model": "talk", "two_pass": True}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            extract(FRAMES[:2], **bad)
    extractor = Extractor()
    extractor.push(FRAMES[0])
    with pytest.raises(ValueError, match="earlier ones had"):
        extractor.push(FRAMES[0, 1:])


@given(st.floats(0.1, 0.9), st.integers(0, 99))
def test_the_clean_up_is_a_median_and_a_closing(density, seed):
    mask = np.random.default_rng(seed).random((20, 31)) < density
    closed = ndimage.binary_closing(ndimage.median_filter(np.pad(mask, 9), 5), np.ones((7, 7)))
    np.testing.assert_array_equal(clean_up(mask), closed[9:-9, 9:-9])


def test_scoring_follows_the_published_rules():
    counts = score([1, 1, 1, 1, 1, 0, 0], [255, 0, 50, 85, 170, 255, 0])
    assert counts == (1, 2, 1) and (counts.precision, counts.recall, counts.f_measure) == (
        1 / 3,
        0.5,
        0.4,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "first", "least"),
    [("highway", 469, 0.96), ("clips/office", 569, 0.93), ("clips/traffic", 50, 0.65)],
)
def test_published_clips(data, folder, first, least):
    clip = media.open_clip(data / folder / "input")
    truth = list(true_masks(data / folder / "groundtruth", clip))
    masks = extract(np.stack(list(clip.frames))).masks
    assert score(masks[first:], truth[first:]).f_measure >= least
