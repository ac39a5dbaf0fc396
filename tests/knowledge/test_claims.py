import codecs

import pytest

from teco.knowledge.claims import Conditions, Evidence, Hypothesis, Lesson
from teco.knowledge.store import KnowledgeStore
from teco.records.errors import InputError
from tests.knowledge.samples import header, snapshot

LESSON = Lesson(
    text="Masked lanes of a max need other=-inf.\n\n---\n\nSinon, ça casse.",
    kind="correctness",
    family="mask_elision",
    conditions=Conditions(tags=("softmax", "no"), gpus=("a100",), triton=("3.10",)),
    evidence=(
        Evidence("0123", note="line 1\n---\n<<<<<<< x\nkey: 'é' #"),
        Evidence("b", False, "null", "measured", 0.9),
    ),
    author="some-model",
)
HYPOTHESIS = Hypothesis(
    text="Four stages beat two.", source="docs/a.rst#b", factor="num_stages", control=2, treatment=4
)


def test_claims_come_back_as_they_were_added(store):
    lesson, hypothesis = store.add_lesson(LESSON), store.add_hypothesis(HYPOTHESIS)
    (store.path / "index.json").unlink()
    reopened = KnowledgeStore(store.path)
    assert (reopened.lessons(), reopened.hypotheses()) == ({lesson: LESSON}, {hypothesis: HYPOTHESIS})
    assert header(store.path / lesson)["conditions"]["triton"] == ["3.10"]
    assert header(store.path / hypothesis)["format_version"] == 1


def test_the_same_words_gain_evidence_and_keep_their_verdict(store):
    path = store.add_hypothesis(HYPOTHESIS)
    store.mark_hypothesis(path, "refuted", "It was slower.", [Evidence("a", supports=False)])
    again = Hypothesis(text="four  stages beat TWO", source="elsewhere", evidence=(Evidence("b"), Evidence("b")))
    assert store.add_hypothesis(again) == path
    stored = store.hypotheses()[path]
    assert (stored.verdict, [each.run for each in stored.evidence]) == ("refuted", ["a", "b"])
    assert store.add_lesson(Lesson(text="Keep n < 16.")) != store.add_lesson(Lesson(text="Keep n > 16."))


def test_merging_moves_the_evidence_and_deletes_nothing(store):
    first, second, third = (store.add_lesson(Lesson(text=run, evidence=(Evidence(run),))) for run in "abc")
    store.merge(second, into=first)
    store.merge(third, into=second)
    assert store.add_lesson(Lesson(text="c", evidence=(Evidence("d"),))) == first
    lessons = store.lessons()
    assert [each.run for each in lessons[first].evidence] == ["a", "b", "c", "d"]
    assert (lessons[third].status, lessons[third].merged_into, lessons[third].text) == ("merged", first, "c")
    with pytest.raises(InputError, match="into itself"):
        store.merge(first, into=third)


def test_bad_requests_are_refused_and_change_nothing(store):
    lesson, hypothesis = store.add_lesson(LESSON), store.add_hypothesis(HYPOTHESIS)
    before = snapshot(store.path)
    for request, cause in [
        (lambda: store.mark_lesson(hypothesis, "retired", ""), "no lesson"),
        (lambda: store.mark_lesson(lesson, "great", ""), "status"),
        (lambda: store.merge(lesson, into=hypothesis), "no lesson"),
        (
            lambda: store.add_evidence("lessons/../../elsewhere.md", [Evidence("a")]),
            "no lesson or hypothesis",
        ),
        (lambda: store.add_lesson(Lesson(text=" \x1b")), "needs some text"),
        (lambda: store.add_lesson(Lesson(text="x " * 2**20)), "limit of 1 MB"),
    ]:
        with pytest.raises(InputError, match=cause):
            request()
    assert snapshot(store.path) == before


def test_a_models_text_cannot_escape_the_folder_or_pose_as_damage(store):
    path = store.add_lesson(Lesson(text="---\nformat_version: 9\n---\n../../x\n<<<<<<< a\n>>>>>>> b\n\udc80"))
    assert (store.path / path).resolve().parent == store.path / "lessons"
    assert store.problems() == () and "../../x" in store.lessons()[path].text


TYPED = """\
---
# Seen in review.
Kind: Correctness
owner: [Zoë]
tags: Softmax, dot
evidence: a talk
---

Café rule.
"""


@pytest.mark.parametrize(
    "content",
    [
        TYPED.encode(),
        TYPED.encode("utf-8-sig"),
        TYPED.replace(": ", ":\xa0").encode(),
        codecs.BOM_UTF16_BE + TYPED.encode("utf-16-be"),
        TYPED.replace("\n", "\r\n").encode("utf-16"),
        TYPED.replace("\n", "\r").encode(),
        ("\n" + TYPED.replace("---\n", "--- \n")).encode(),
    ],
)
def test_a_lesson_that_a_person_typed_is_read_and_marked_in_place(store, content):
    file = store.path / "lessons/My Lesson.MD"
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    assert store.lessons() == {
        "lessons/My Lesson.MD": Lesson(
            text="Café rule.",
            kind="correctness",
            conditions=Conditions(tags=("Softmax", "dot")),
            evidence=(Evidence(note="a talk"),),
        )
    }
    store.mark_lesson("lessons/My Lesson.MD", "retired", "Déjà fixed.")
    [marked] = store.lessons().values()
    assert (marked.status, marked.reason, marked.text) == ("retired", "Déjà fixed.", "Café rule.")
    assert file.read_bytes()[:75] == content[:75] and file.read_bytes()[-14:] == content[-14:]


@pytest.mark.parametrize("space", [" ", "\xa0"])
def test_a_lesson_that_is_not_utf_8_opens_and_loses_no_byte(store, space):
    file = store.path / "lessons/old.md"
    file.parent.mkdir(parents=True)
    file.write_bytes(TYPED.replace("a talk", "a café").replace(": ", f":{space}").encode("cp1252"))
    store.add_evidence("lessons/old.md", [Evidence("a")])
    [lesson] = store.lessons().values()
    assert (lesson.kind, lesson.text, lesson.evidence[0].note) == ("correctness", r"Caf\xe9 rule.", r"a caf\xe9")
    assert file.read_bytes().endswith(b"---\n\nCaf\xe9 rule.\n")


@pytest.mark.parametrize("front", ["", "---\n---\n", "---\n  kind: speed\n---\n", "---\n{kind: speed}\n...\n"])
def test_any_front_matter_or_none_can_be_added_to(store, front):
    file = store.path / "lessons/plain.md"
    file.parent.mkdir(parents=True)
    file.write_text(front + "# A rule\nNo final newline")
    store.add_evidence("lessons/plain.md", [Evidence("a")])
    assert store.lessons()["lessons/plain.md"] == Lesson(text="# A rule\nNo final newline", evidence=(Evidence("a"),))


def test_python_frontmatters_own_keys_and_yamls_own_types_do_no_harm(store):
    file = store.path / "lessons/plain.md"
    file.parent.mkdir(parents=True)
    file.write_text("---\ncontent: a\nhandler: b\ntriton: 8.10\ntags: no\n---\nA rule.")
    assert store.lessons() == {
        "lessons/plain.md": Lesson(text="A rule.", conditions=Conditions(("no",), (), ("8.10",)))
    }


@pytest.mark.parametrize("own", ["reviewed.by: Ann", "see/also: [a, b]", "og:title: Mine", "$schema: x", '"why?": so'])
def test_a_persons_key_of_any_spelling_outlives_the_key_above_it(store, own):
    path = store.add_lesson(LESSON)
    file = store.path / path
    file.write_text(file.read_text().replace("status: active\n", f"status: active\n{own}\n"))
    store.mark_lesson(path, "retired", "")
    assert f"status: retired\n{own}\n" in file.read_text()
