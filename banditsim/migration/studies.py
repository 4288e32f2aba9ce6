"""A study's checkpoint of version 1 or 2 as one of version 3. Its runs stay as their release made them."""

import io
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import append_fields

from banditsim.migration.settings import with_added_options
from banditsim.storage import Arrays

Header = dict[str, Any]

_DEFAULTS_OF_VERSION_1 = {
    "optimism": "1",
    "spread": "1",
    "epsilon": "5 / step^0.5",
    "ridge": 1,
    "rescale": True,
    "half_life": None,
    "clipping.warmup": None,
    "clipping.clip_rate": None,
    "clipping.clip_decay": 0,
    "clipping.budget": 0.04,
    "clipping.greedy_share": 0.2,
    "clipping.floor": 1,
    "exploration": "exact",
    "variance": "sample",
    "sequence": "asymptotic",
    "baseline.share": 0.1,
}


def as_container(path: Path) -> Path | IO[bytes]:
    """Version 1 had its header as plain JSON. Any other file is left to the reader, which also reports damage."""
    with suppress(Exception), zipfile.ZipFile(path) as old:
        header = old.read("stamp.json")
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as new:
            with new.open("header.npy", "w") as entry:
                np.lib.format.write_array(entry, np.frombuffer(header, np.uint8))
            for name in set(old.namelist()) - {"stamp.json"}:
                new.writestr(name, old.read(name))
        return file
    return path


def upgraded_study(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """The header's "unrecorded" names the groups of settings that the file lacks, which are taken on trust."""
    if header["version"] > 2:
        return header, arrays
    settings = list(map(with_added_options, header["settings"]))
    header = header | {"release": None, "settings": settings}
    if header["version"] == 1:
        header |= {"defaults": [_DEFAULTS_OF_VERSION_1] * len(settings), "unrecorded": ["monitors", "drift"]}
    # `current` was of the final policy.
    return header, {
        part: append_fields(runs, "true_policy", runs["true_current"], usemask=False) for part, runs in arrays.items()
    }
