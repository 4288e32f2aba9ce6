"""Short runs of tools/calibrate_offline.py. The limits allow for the run's own chance."""

import numpy as np

from tools import calibrate_offline as calibration


def test_intervals_cover_and_are_not_needlessly_wide_on_random_settings(monkeypatch):
    monkeypatch.setattr(calibration, "POPULATION", 100_000)
    drawn = (calibration.Setting.draw([7, number]) for number in range(200))
    settings = [each for each in drawn if each.rows <= 2_000 and not each.needs_models][:10]
    cells = [calibration.run(each, 30) for each in settings]
    for name in ("value", "robust value", "difference"):
        assert 0.93 < np.mean([cell[name][0] for cell in cells]) < 0.99, name
    assert np.mean([cell["safe bound"][0] for cell in cells]) > 0.96
    assert np.mean([cell["design"][0] for cell in cells]) >= 0.99
