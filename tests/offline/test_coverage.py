"""Short runs of tools/calibrate_offline.py. Floors allow three standard errors of the run's own chance."""

import math
from collections import defaultdict

import numpy as np
import pytest

from tools import calibrate_offline as studies


def coverage(study, logs):
    cells = defaultdict(list)
    for seed in range(logs):
        for row, column, covered, _ in studies.measure(study, seed):
            cells[row, column].append(covered)
    return {cell: np.mean(covered) for cell, covered in cells.items()}


def test_joint_intervals_cover_in_regions():
    for (row, column), share in coverage(studies.joint, 400).items():
        if "200" not in row and column != "delta 0.8":
            assert share == pytest.approx(0.95, abs=0.035), (row, column)


@pytest.mark.parametrize(
    ("study", "logs"),
    [
        (studies.clicks, 200),
        (studies.hard, 100),
        (studies.paired, 100),
        (studies.other_estimators, 200),
        (studies.adaptive, 60),
    ],
)
def test_intervals_cover(study, logs):
    for cell, share in coverage(study, logs).items():
        assert share >= 0.94 - 3 * math.sqrt(0.94 * 0.06 / logs), cell
