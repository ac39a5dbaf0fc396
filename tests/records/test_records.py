import pytest

from teco.records import codec
from teco.records.errors import InputError
from teco.records.run.journal import Event, Noted, Tried, read_journal
from teco.records.timing import Duration, MixedTimingError


def test_a_measurement_and_an_estimate_never_form_a_ratio():
    assert Duration(3.0, "measured") / Duration(2.0, "measured") == 1.5
    with pytest.raises(MixedTimingError):
        Duration(3.0, "measured") / Duration(2.0, "estimated")


def test_an_event_survives_json():
    event = Tried("n1", {"BLOCK": 64}, (Duration(1.0, "estimated"), None))
    assert codec.loads_any(Event, codec.dumps(event, Event)) == event


def test_fields_of_a_later_version_are_ignored():
    assert codec.loads_any(Event, '{"type": "Noted", "text": "a", "mood": 1}') == Noted("a")


@pytest.mark.parametrize(
    "text", ['{"ms": "1", "timing": "measured"}', '{"ms": 1, "timing": "guessed"}', "{}", "[", "[]"]
)
def test_data_of_the_wrong_form_is_refused(text):
    with pytest.raises(codec.DecodeError):
        codec.loads(Duration, text)


@pytest.mark.parametrize(("content", "message"), [("", "not the journal"), ("<<<<<<< HEAD\n", "line 1, is damaged")])
def test_a_file_that_is_no_journal_is_named(content, message, tmp_path):
    (tmp_path / "j").write_text(content)
    with pytest.raises(InputError, match=message):
        read_journal(tmp_path / "j")
