import sys
import tomllib
from pathlib import Path

import pytest

import feduq
from feduq.errors import EXTRAS


def test_the_packages_that_messages_name_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert {name: own for name, own in project["optional-dependencies"].items() if name != "dev"} == EXTRAS


def test_a_hugging_face_source_without_its_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(feduq.FeduqError, match=r'needs the extra hf.*pip install "datasets>='):
        feduq.fit("linear", "hf:some/name:train")
