import pytest


def _holds(new, stored):
    """Whether `new` has every value that was stored, whatever else it has gained."""
    if isinstance(stored, dict):
        return all(key in new and _holds(new[key], value) for key, value in stored.items())
    if isinstance(stored, list) and stored:
        return len(new) == len(stored) and all(map(_holds, new, stored))
    return new == stored or stored == []


@pytest.fixture
def holds():
    return _holds
