"""Loading LightGBM, which links the system's OpenMP library and does not bring it along."""

from types import ModuleType

from banditsim.errors import InputError


def load_lightgbm() -> ModuleType:
    try:
        import lightgbm
    except OSError as error:
        raise InputError(
            "This needs LightGBM, which could not be loaded. It needs the system's OpenMP library: install libgomp1 on "
            f"Debian or Ubuntu, libgomp on Fedora, or libomp on macOS (brew install libomp). The loader said: {error}"
        ) from error
    return lightgbm
