"""Short runs of the calibration tools. The limits allow for the run's own chance."""

from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _tools(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")


def test_intervals_cover_and_are_not_needlessly_wide_on_random_settings(monkeypatch):
    import calibrate_offline as calibration
    import rates

    monkeypatch.setattr(calibration, "POPULATION", 100_000)
    drawn = (calibration.Setting.draw([7, number]) for number in range(200))
    settings = [each for each in drawn if each.rows <= 2_000 and not each.needs_models][:10]
    cells = [rate for x in settings for rate in calibration.measured(x, x.coverage, 25, rates.Rate.of_coverage)]
    shares = {rate.figure: rate.share for rate in rates.pooled(cells)}
    for name in ("value", "robust value", "difference"):
        assert 0.93 < shares[name] < 0.995, name
    assert shares["safe bound"] > 0.96


def test_a_calibration_can_fail_and_counts_withheld_bounds_apart():
    import rates

    held = (np.arange(400) < 340).tolist()
    assert rates.Rate.of_coverage("cell", "value", held + [None] * 4_000).fails
    assert not rates.Rate.of_coverage("cell", "value", np.arange(400) < 372).fails
    assert rates.Rate.of_errors("cell", "false split", np.arange(400) < 40).fails
    with pytest.raises(SystemExit, match="1"):
        rates.finish(rates.failures([rates.Rate.of_coverage("cell", "value", held)]))
