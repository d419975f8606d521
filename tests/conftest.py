import pytest

from tests.lab.agent import Agent


@pytest.fixture
def agent(tmp_path):
    """An agent that is not yet started, with an empty config directory."""
    with Agent(tmp_path / "node") as made:
        yield made


@pytest.fixture
def calico(tmp_path):
    """An agent that is not yet started, on Calico's config."""
    with Agent(tmp_path / "node", "calico") as made:
        yield made
