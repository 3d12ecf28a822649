import pytest


@pytest.fixture(params=["client", "in process"])
def engine(request, client):
    """An Offload's argument."""
    return client if request.param == "client" else None
