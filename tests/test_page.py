"""The writing pad, in Chromium."""

import shutil
from dataclasses import replace

import pytest
from helpers import random_model, small_config
from playwright.sync_api import expect, sync_playwright
from serving import running

from treadle import LanguageModel
from treadle.sampling.penalties import repetition_curve

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)> It was"


@pytest.fixture(scope="module")
def filler(tokenizer):
    own = tokenizer.with_special_tokens(3, None)
    own.roles = replace(own.roles, objective="span")
    lm = LanguageModel(random_model(small_config(vocabulary=len(own))), own)
    lm.generate([1] * 100, max_tokens=2)  # compiles the kernels
    return lm


@pytest.fixture
def page(filler):
    with running(filler, api_key="secret") as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_contain_text("small")
        page.get_by_label("Your text").fill(MARKUP)
        yield page
        browser.close()
        assert not faults


def written(page, keys):
    with page.expect_response("**/v1/completions"):
        page.keyboard.press(keys)
    expect(page.locator("#undo")).to_be_enabled()
    return page.get_by_label("Your text").input_value()


def test_continue_retry_undo_and_reload_by_keyboard(page):
    first = written(page, "Control+Enter")
    assert first.startswith(MARKUP) and first != MARKUP
    expect(page.locator("#status")).to_contain_text("tokens/s")
    second = written(page, "Alt+r")
    assert second.startswith(MARKUP) and second not in (first, MARKUP)
    third = written(page, "Control+Enter")
    assert third.startswith(second)
    page.keyboard.press("Alt+z")
    page.reload()
    expect(page.get_by_label("Your text")).to_have_value(second)


def test_undo_never_takes_the_user_s_own_words(page):
    written(page, "Control+Enter")
    page.keyboard.type(" mine")
    expect(page.locator("#undo")).to_be_disabled()


def test_stop(page, filler):
    with filler.engine._turn:  # the engine cannot answer meanwhile
        page.keyboard.press("Control+Enter")
        expect(page.locator("#continue")).to_be_disabled()
        page.keyboard.press("Escape")
        expect(page.locator("#continue")).to_be_enabled()
    expect(page.get_by_label("Your text")).to_have_value(MARKUP)


def test_a_gap_is_filled_at_the_cursor_and_tinted_as_text(page):
    page.get_by_label("Tint unlikely tokens").check()
    page.get_by_label("Your text").focus()
    for _ in " was":
        page.keyboard.press("ArrowLeft")
    text, tinted = written(page, "Alt+g"), "".join(page.locator("#tints span").all_text_contents())
    assert tinted and text == MARKUP.removesuffix(" was") + tinted + " was"
    assert page.locator("img").count() == 0


def test_the_curve_is_the_sampler_s_and_follows_the_sliders(page):
    drawn = page.evaluate("import('./pad.js').then(pad => [4, 3, 2, 1, 0].map(age => pad.penaltyAt(age, 2, 5, 0.7)))")
    assert drawn == pytest.approx(repetition_curve(2, 5, 0.7, 5).tolist())
    before = page.locator("#curve").get_attribute("points")
    page.locator("[name=repetition_penalty_slope]").press("Home")
    assert page.locator("#curve").get_attribute("points") != before


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 340, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    expect(page.locator("#continue")).to_be_in_viewport()
