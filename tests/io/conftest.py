import pytest

from sparsa.errors import SparsaError
from sparsa.io import read


@pytest.fixture
def load(tmp_path):
    """Saves text or bytes under a name, and reads the file."""

    def load(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path, **options)

    return load


@pytest.fixture
def refusal(load):
    """The one-line message, naming the file, with which reading it fails."""

    def refusal(name, content, kind=ValueError, **options):
        with pytest.raises(SparsaError) as caught:
            load(name, content, **options)
        message = str(caught.value)
        assert isinstance(caught.value, kind)
        assert name in message
        assert "\n" not in message
        return message

    return refusal
