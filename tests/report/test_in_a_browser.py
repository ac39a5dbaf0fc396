"""The page as headless Chromium shows it."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

from teco.commands.report import write_report
from teco.knowledge.store import KnowledgeStore
from tests.report.journals import MARKUP, events, save, save_bench

pytestmark = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH"),
    pytest.mark.xdist_group("browser"),
]
_OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
_SOURCES = {
    "run": lambda folder, said: save(folder, events(said=said)),
    "interrupted": lambda folder, said: save(folder, events(said=said)[:-3]),
    "bench": save_bench,
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        options = dict(executable_path=shutil.which("chromium"), args=[*_OFFLINE.split(), "--disable-sync"])
        with contextlib.closing(playwright.chromium.launch(**options)) as chromium:
            yield chromium


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the report on a source. `seen` collects what the page logs, and all that it asks for but itself."""

    def open_report(source, edit=lambda html: html, **options):
        file = tmp_path / "the report.html"
        write_report(str(source), KnowledgeStore(tmp_path / "store"), file)
        file.write_text(edit(file.read_text()))
        page, seen = stack.enter_context(browser.new_context(**options)).new_page(), []
        page.on("console", lambda message: seen.append(message.text))
        page.on("pageerror", lambda error: seen.append(str(error)))
        page.on("request", lambda request: request.url == file.as_uri() or seen.append(request.url))
        page.goto(file.as_uri())
        return page, seen

    with contextlib.ExitStack() as stack:
        yield open_report


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")


@pytest.mark.parametrize("kind", _SOURCES)
def test_markup_stays_text_and_nothing_is_logged_or_fetched(visit, tmp_path, kind):
    page, seen = visit(_SOURCES[kind](tmp_path / "out", MARKUP), viewport=dict(width=380, height=800))
    unfold(page)
    shown = page.inner_text("main")
    assert f"softmax_kernel{MARKUP}" in shown
    assert f"split code{MARKUP}" in shown
    assert page.locator("script, img, #planted").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert seen == []


def test_the_policy_stops_markup_that_did_get_in(visit, tmp_path):
    page, seen = visit(save(tmp_path, events()), lambda html: html.replace("<main>", f"<main>{MARKUP}"))
    assert page.locator("#planted").count() == 1
    assert page.title() != "owned"
    assert any("Content Security Policy" in message for message in seen)


@pytest.mark.parametrize("width", [380, 1280])
@pytest.mark.parametrize("kind", _SOURCES)
def test_the_first_screen_has_the_verdict_the_gain_and_the_limits(visit, tmp_path, kind, width):
    page, _ = visit(_SOURCES[kind](tmp_path / "out", ""), viewport=dict(width=width, height=720))
    for part in (".gain .badge.estimated", ".verdict", ".limits", ".not-checked"):
        box = page.locator(part).first.bounding_box()
        assert box["y"] + box["height"] <= 720, part


def test_it_follows_the_readers_colour_scheme(visit, tmp_path):
    page, _ = visit(save(tmp_path, events()))
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(17, 20, 26)"]


def test_a_node_opens_on_its_own_diff_verdict_prompt_and_reply(visit, tmp_path):
    page, _ = visit(save(tmp_path, events()))
    assert not page.locator("#n1").is_visible()
    page.get_by_role("link", name="write split").click()
    assert page.locator("#n1 .added").all_inner_texts() == ["+SPLIT = 1  # "]
    unfold(page)
    first, second, child = (page.inner_text(f"#n{number}") for number in (1, 2, 3))
    assert all(text in first for text in ("Verdict: pass", "no BLOK", "write the split one", "split code"))
    assert all(text in second for text in ("Verdict: fail", "two programs write one element", "racy code"))
    assert "racy" not in first + child
    assert page.locator("#n3 .added").all_inner_texts() == ["+ROWS = 4"]
    assert page.locator(".node .standing").all_inner_texts() == ["emitted", "emitted", "failed"]
