import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
SAME_ALGORITHM = ["horizons", "interfaces", "oracles", "adaptive", "regret", "solve", "sweeps"]


def quick(out, *arguments):
    command = [sys.executable, "-m", "benchmarks", "--quick", "--out", out, *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    table = pd.read_csv(out / "results.csv")
    assert (table.ofwjax_us > 0).all()
    assert all(name in (out / "results.md").read_text("utf-8") for name in table.case)
    # Where a peer runs the same algorithm, its answer is independent truth.
    alike = table[table.suite.isin(SAME_ALGORITHM) & ~table.case.str.contains("against")]
    assert set(alike.dropna(subset="peer").our_quality_is) == {"same"}
    return table


def test_a_job_and_a_part_are_measured_beside_their_peers(tmp_path):
    table = quick(tmp_path, "jobs", "sweeps", "--match", "Track|24 points")
    assert "Numba" in set(table[table.suite == "sweeps"].peer)
    jobs = table[table.suite == "jobs"]
    assert jobs.peer_quality.max() == pytest.approx(jobs.peer_quality.min(), rel=1e-3)
    assert (jobs.quality < jobs.peer_quality).all()
    assert (jobs.peer_quality < jobs.trivial).all()
    assert (tmp_path / "jobs.png").exists()


@pytest.mark.slow
def test_every_suite_runs(tmp_path):
    assert quick(tmp_path).suite.nunique() == 13
