import pytest

from parity.errors import UsageError
from parity.settings import Settings


def test_spellings_of_one_thing_are_one_thing():
    settings = Settings.parse(
        {"precisions": ["fp16, FP16,float16", "o2-BF16"], "modes": ["To_Static"], "level": "FULL"}
    )
    assert (settings.precisions, settings.modes, settings.level) == (("float16", "O2-bfloat16"), ("to_static",), "full")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"precisions": ["flaot16"]}, "--parity-dtype: unknown dtype 'flaot16'. Did you mean 'float16'"),
        ({"precisions": ["bf61"]}, "Did you mean 'bfloat16'"),
        ({"modes": ["eagre"]}, "Did you mean 'eager'"),
        ({"modes": [" ,"]}, "no name"),
        ({"level": "ful"}, "Did you mean 'full'"),
        ({"timeout": "0"}, "positive"),
        ({"timeout": "nan"}, "positive"),
        ({"timeout": "soon"}, "--parity-timeout: .*'soon'"),
        ({"seed": "-1"}, "whole number"),
        ({"python": "/no/such/python"}, "not an executable"),
    ],
)
def test_a_bad_value_is_explained(given, message):
    with pytest.raises(UsageError, match=message):
        Settings.parse(given)


def test_settings_give_back_their_own_command_line():
    typed = {"ops": ["a,b"], "level": "smoke", "strict": True, "shard": "1/3", "sample": "axis=[0,1]", "timeout": "2"}
    assert sorted(Settings.parse(typed).arguments()) == [
        "--parity-level=smoke",
        "--parity-op=a,b",
        "--parity-sample=axis=[0,1]",
        "--parity-shard=1/3",
        "--parity-strict",
        "--parity-timeout=2.0",
    ]
