import pytest

from tests.spellings import write


@pytest.fixture
def file(tmp_path):
    """Write text or bytes to a new file."""
    return lambda content, name="data.csv": write(tmp_path / name, content)
