import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ofwjax.background import scene


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Run an example, check that it drew a picture, and return the numbers after a label."""

    def run(name, label, *arguments):
        monkeypatch.setattr(
            sys, "argv", [name, *map(str, arguments), "--out", str(tmp_path / "out.png")]
        )
        runpy.run_path(
            str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__"
        )
        assert np.std(Image.open(tmp_path / "out.png")) > 0
        found = re.findall(rf"{label} +([\d.,e+]*\d)", capsys.readouterr().out)
        return [float(number.replace(",", "")) for number in found]

    return run


@pytest.mark.slow
def test_both_algorithms_track_the_drifting_matrix(script):
    still, exact, inexact = script("drifting_completion", "dynamic regret")
    assert max(exact, inexact) < still / 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "known"), [("msci", 1.5057), ("nyse-o", 250.5971)])
@pytest.mark.usefixtures("standard_promotion")
def test_the_best_constant_portfolio(script, data, name, known):
    wealth = script("portfolio", "final wealth", data / "prices" / f"{name}.npz")
    assert wealth[-1] == pytest.approx(known, rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_scion_learns_a_text_as_well_as_its_rivals(script, tmp_path):
    words = np.random.default_rng(0).choice(["frank ", "wolfe ", "oracle ", "vertex "], 3000)
    (tmp_path / "text").write_text("".join(words))
    scion, *rivals = script("transformer", "loss", tmp_path / "text", "--width", 16, "--steps", 100)
    assert scion < min(rivals) + 0.03 < 1  # guessing among its 16 characters loses 2.8


@pytest.mark.slow
def test_the_video_loss_falls(script, tmp_path):
    frames = [frame[..., 0] for frame, _ in scene(150, 40, 48)]
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    assert max(script("video_loss", "cumulative loss", tmp_path)) < 0.6 * np.sum(
        np.square(frames, dtype=float)
    )


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_a_learned_schedule_beats_the_theorems_step(script):
    theorem, learned = script("learn_schedule", "cumulative loss")
    assert learned < 0.9 * theorem
