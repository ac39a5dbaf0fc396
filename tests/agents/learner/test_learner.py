import codecs
from concurrent.futures import ThreadPoolExecutor

import pytest

from teco.agents.learner.extraction import _techniques
from teco.commands.learning.reflect_and_learn import LearningServices, learn
from teco.knowledge.vocabulary import TAGS
from teco.records.errors import InputError
from teco.records.jobs.protocol import ApiJob
from teco.records.run.strategy import FAMILIES
from teco.tools.docs import docs_search, documents
from tests import scripted_server as scripted
from tests.agents.scripted_models import guesses, with_model

CLAIM = "For softmax, num_warps=8 is faster than 4 on wide rows."
PAGES = {
    "guide.md": f"# Intro\n\nHello.\n\n```python\n# no heading\n```\n\n## Warps\n\n{CLAIM}\n",
    "guide.rst": f"Intro\n=====\n\nHello.\n\n.. note:: none\n\n\nWarps\n-----\n\n{CLAIM}\n",
    "guide.html": "<script>tl.nothing()</script>" + "\n" * 8 + f"<h2>Warps</h2><p>{CLAIM.replace('8', '<b>8</b>')}</p>",
    "guide.py": "raise SystemExit('never run')" + "\n" * 7 + f"pass\n# Warps\n#\n# {CLAIM}\n",
}


class Remembering:
    """Asks the real worker once."""

    def __init__(self, outcome):
        self.jobs, self._outcome = 0, outcome

    def run(self, job):
        assert job == ApiJob()
        self.jobs += 1
        return self._outcome


@pytest.fixture(scope="module")
def listing(pool):
    return pool.run(ApiJob())


@pytest.fixture
def workers(listing):
    return Remembering(listing)


@pytest.fixture
def study(store, workers, tmp_path):
    def learn_from(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return learn(LearningServices(store, pool=workers), [tmp_path / name])

    return learn_from


@pytest.mark.parametrize("name", PAGES)
def test_each_format_gives_a_hypothesis_that_names_its_source(study, store, name):
    assert study(name, PAGES[name]).missing_api == ()
    (found,) = store.hypotheses().values()
    assert (found.text, found.source) == (CLAIM, f"{name}, line 9")
    assert (found.factor, found.control, found.treatment, found.conditions.tags) == ("num_warps", 4, 8, ("softmax",))


@pytest.mark.parametrize("mark, encoding", [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16"), (b"", "cp1252")])
def test_files_as_people_save_them(study, store, mark, encoding):
    study("Mon guide é.MD", mark + PAGES["guide.md"].replace("Hello", "Héllo").replace("\n", "\r\n").encode(encoding))
    assert [each.source for each in store.hypotheses().values()] == ["Mon guide é.MD, line 9"]


def test_kernel_source_gives_its_techniques_and_numbers(study, store):
    source = (
        '@triton.jit\ndef k(p):\n    tl.atomic_add(p, 1, sem="relaxed")\n\n\ndef f(p):\n    k[(1,)](p, num_warps=16)\n'
    )
    study("rms_norm.py", source)
    found = {each.factor: (each.source, each.treatment) for each in store.hypotheses().values()}
    assert found == {"relaxed atomics": ("rms_norm.py, line 1", None), "num_warps": ("rms_norm.py, line 6", 16)}


def test_api_that_is_not_installed_is_named_and_gives_no_hypothesis(study):
    text = "# Old\n\nUsing tl.libdevice.exp is much faster in a loop.\n\n# Older\n\n`tl.dot(a, b, trans_b=True)`\n"
    result = study("old.md", text + "\n# Fine\n\nSee triton.language.load, tl.float16.name and triton.py.\n")
    assert [(each.name, each.source) for each in result.missing_api] == [
        ("tl.libdevice", "old.md, line 1"),
        ("tl.dot(trans_b=)", "old.md, line 5"),
    ]
    assert result.changes == ()
    assert len(study("new.md", text.replace("tl.libdevice.exp", "tl.exp")).changes) == 1


def test_the_installed_api_is_the_default_and_a_second_study_reopens_nothing(store, workers):
    first = learn(LearningServices(store, pool=workers), [])
    assert any(each.source.startswith("tl.atomic_") for each in store.hypotheses().values())
    store.mark_hypothesis(first.changes[0].path, "refuted", "tried")
    second = learn(LearningServices(store, pool=workers), [])
    assert (second.changes, second.already_known) == ((), len(first.changes))
    assert store.hypotheses()[first.changes[0].path].verdict == "refuted"


def test_every_technique_speaks_the_stores_language():
    assert all(each.family in FAMILIES and TAGS.issuperset(each.tags) for each in _techniques())


@pytest.mark.parametrize(
    "name, content, complaint",
    [
        ("paper.pdf", b"%PDF", "is not a Markdown"),
        ("broken.py", b"def (", "not valid Python"),
        ("binary.md", b"\0\1\2", "not text"),
        ("huge.md", b"x" * (documents.MAX_FILE_MB * 2**20 + 1), "larger than 2 MB"),
    ],
    ids=["pdf", "syntax", "binary", "huge"],
)
def test_a_bad_file_is_refused_when_named_and_skipped_in_a_folder(
    study, store, workers, tmp_path, name, content, complaint
):
    with pytest.raises(InputError, match=complaint):
        study(name, content)
    assert workers.jobs == 0
    (tmp_path / "guide.md").write_text(PAGES["guide.md"])
    result = learn(LearningServices(store, pool=workers), [tmp_path])
    assert (result.documents, len(result.notes)) == (1, name != "paper.pdf")


def test_too_many_files_are_refused(store, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_FILES", 1)
    for name, text in PAGES.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="smaller folder"):
        learn(LearningServices(store, pool=workers), [tmp_path])


def test_a_models_hypothesis_must_quote_its_passage_and_use_real_api(store, workers, tmp_path):
    (tmp_path / "guide.md").write_text(PAGES["guide.md"])
    sound = dict(
        text="Wide rows like wide blocks.", passage=1, quote="on  Wide rows", factor="BLOCK", tags=["softmax", "x"]
    )
    script = guesses(
        sound | dict(control=256, treatment=1024),
        sound | dict(text="Made up.", factor="a", quote="words that it never had"),
        sound | dict(text="No such passage.", factor="b", passage=7),
        sound | dict(text="tl.turbo is faster.", factor="c"),
    )
    with with_model(store, script, workers) as (learning, requests):
        result = learn(learning, [tmp_path / "guide.md"])
        learn(learning, [tmp_path / "guide.md"])
    (found,) = (each for each in store.hypotheses().values() if each.author == "scripted")
    assert (found.source, found.treatment, found.conditions.tags) == ("guide.md, line 9", 1024, ("softmax",))
    assert (len(requests), len(result.notes)) == (1, 3) and "has no tl.turbo" in result.notes[2]


def test_a_failing_model_costs_nothing_of_the_rest(store, workers, tmp_path):
    (tmp_path / "guide.md").write_text(PAGES["guide.md"])
    with with_model(store, lambda request: scripted.fails(400), workers) as (learning, _):
        result = learn(learning, [tmp_path / "guide.md"])
    assert len(result.changes) == 1 and "ended early" in result.notes[0]


def test_the_search_is_lazy_shared_and_needs_no_study(store, workers):
    search = docs_search(store, workers)
    assert workers.jobs == 0
    with ThreadPoolExecutor(4) as threads:
        answers = set(threads.map(search, ["atomic add"] * 4))
    assert answers == {docs_search(store, workers)("atomic add")}
    assert workers.jobs == 2 and not store.path.exists()
    assert answers.pop().startswith("tl.atomic_add(pointer, val")


@pytest.mark.parametrize(
    "query, expected",
    [
        ("tl.arrange", "has no tl.arrange (nearest: tl.arange"),
        ("triton.language.tanh", "nearest: tl.extra.libdevice.tanh"),
        ("cumulative sum", "tl.cumsum("),
        ("how do I pipeline a loop", "tl.range("),
        ("qqq", "Nothing in the documentation"),
    ],
)
def test_search_answers(store, workers, query, expected):
    assert expected in docs_search(store, workers)(query)


def test_studied_documents_are_searched_with_a_warning_about_old_api(study, store, workers):
    study("tips.md", "# Zebras\n\nStripe rows like zebras.\n")
    study("tips.md", "# Zebras\n\nStripe rows with tl.zebra.\n")
    answer = docs_search(store, workers)("zebra stripes")
    assert answer.startswith("[tips.md, line 1; this Triton has no tl.zebra]") and "like zebras" not in answer
