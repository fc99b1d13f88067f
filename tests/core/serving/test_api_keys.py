import itertools

import pytest

from laya_plugins import BundleError, Unauthorized
from shared_core.api.settings import Settings
from shared_core.serving.api_keys import ApiKeys


def accepted(keys, *candidates):
    def is_accepted(key):
        try:
            keys.authorize(key)
        except Unauthorized:
            return False
        return True

    return list(filter(is_accepted, [*candidates, "", None]))


@pytest.mark.parametrize(
    "setting", [["the,first-key", "the-second-key"], "the,first-key the-second-key"]
)
def test_several_keys(setting):
    keys = ApiKeys(Settings.resolve(api_key=setting))
    both = ["the,first-key", "the-second-key"]
    assert accepted(keys, *both, " ".join(both), "the") == both


def test_a_phrase_is_not_taken_for_several_keys():
    with pytest.raises(BundleError, match="spaces separate several keys"):
        Settings.resolve(api_key="open sesame")
    with pytest.raises(BundleError, match="setting api_key"):
        Settings.resolve(api_key=[None])


def test_keys_follow_their_file_and_survive_a_bad_edit(tmp_path, logged):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfold  # billing\r\n\r\n# none\r\na#b\r\n")
    keys = ApiKeys(Settings.resolve(api_key="fixed", api_key_file=file), itertools.count().__next__)
    candidates = "fixed", "old", "a#b", "new", "billing", "none"
    assert accepted(keys, *candidates) == ["fixed", "old", "a#b"]
    file.write_text("new\n")
    assert accepted(keys, *candidates) == ["fixed", "new"]
    for edit in (lambda: file.write_text(""), file.unlink):
        edit()
        assert accepted(keys, *candidates) == ["fixed", "new"]
    assert sum("earlier API keys stay in use" in line for line in logged()) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"# none yet\n", "holds no key"),
        (b"good\nsecret words\n", "keys:2: write one key a line"),
        ("secret".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_stops_the_start(tmp_path, content, message):
    if content:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(BundleError, match=message) as refusal:
        ApiKeys(Settings.resolve(api_key_file=tmp_path / "keys"))
    assert "secret" not in str(refusal.value)
