import pytest

from feduq import FeduqError
from feduq.config.config_file import read_config, write_config
from feduq.config.settings import as_config, parse_settings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"round": 3}, 'Did you mean "rounds"'),
        ({"rounds": 2.5}, "whole number"),
        ({"rounds": True}, "whole number"),
        ({"lr": 0}, "above 0"),
        ({"lr": float("nan")}, "above 0"),
        ({"dropout": 1}, "below 1"),
        ({"optimizer": "adam"}, 'Did you mean "adamw"'),
        ({"partition": "dirichlet"}, "dirichlet:0.3"),
        ({"hidden": "128,x"}, "whole numbers"),
        ({"local_epochs": 1, "local_steps": 2}, "not both"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(FeduqError, match=message):
        parse_settings(given)


def test_lists_may_be_text_or_sequences():
    assert parse_settings({"hidden": "8, 4", "ood_classes": "8,9"}) == parse_settings(
        {"hidden": [8, 4], "ood_classes": (8, 9)}
    )


def test_settings_survive_toml(tmp_path):
    settings = parse_settings({"hidden": "8,4", "lr": 0.1, "keep_momentum": True, "ood_classes": ['a "b", c']})
    write_config(tmp_path, as_config(settings))
    assert parse_settings(read_config(tmp_path / "config.toml")) == settings
