import pytest

from tests.redirect.support import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
