import pytest

from safetrain.commands.preflight.preparation import prepare_rows
from safetrain.config.compose import ConfigFile, compose
from safetrain.config.validate import validate
from safetrain.data.locating.locate import locate
from safetrain.findings import Report


@pytest.fixture
def prepared():
    """The checked rows of a command line, and their task."""

    def prepare(*arguments):
        config = validate(compose(["data.cache_dir=cache", "data.validation_fraction=0", *arguments], ConfigFile()))
        result = prepare_rows(config, locate(config.data), Report(), [])
        return result.task, result.main

    return prepare
