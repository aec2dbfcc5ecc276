import pytest
from support.helpers import toy_recording

from lfads_suite.data.writers import write_recording


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty current directory, but for a small recording in a.h5."""
    monkeypatch.chdir(tmp_path)
    write_recording("a.h5", toy_recording())
    return tmp_path
