"""Tests the report in the Chromium on the PATH."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from micl.report.page import write_report
from tests.report.records import MARKUP_NAMES, make_dataset, make_record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    assert executable, "These tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a record's page. Afterwards, any error or request for another file fails the test."""
    page, path, errors = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.on(
        "request", lambda request: request.url.startswith(("data:", path.as_uri())) or errors.append(request)
    )

    def open_report(record):
        write_report(path, record)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []


@pytest.fixture
def record(tmp_path):
    return make_record(*make_dataset(tmp_path, ["cat", "dog", "owl"], 60), rounds=3)


def test_selecting_a_class_filters_the_images_and_highlights_its_curve(open_report, record):
    page = open_report(record)
    assert len(set(page.locator(".card h3").all_text_contents())) == 3
    page.select_option("#filter", label="dog")
    assert set(page.locator(".card h3").all_text_contents()) == {"dog"}
    assert page.locator(".curve.highlighted").text_content() == "dog"
    page.get_by_role("button", name="owl").click()
    assert set(page.locator(".card h3").all_text_contents()) == {"owl"}


def test_each_round_button_shows_the_box_of_its_round(open_report, record):
    card = open_report(record).locator("#training .card").first
    image_index = int(card.locator(".name").text_content().removesuffix(".png"))
    for round_number, round_ in enumerate(record.rounds, 1):
        card.get_by_label(f"Round {round_number}").click()
        rectangle = card.locator("rect.detector").first
        x, y, width, height = (int(rectangle.get_attribute(name)) for name in ("x", "y", "width", "height"))
        assert [x, y, x + width, y + height] == round_.detector[image_index].detections.boxes[
            0
        ].round().tolist()


def test_best_examples_outrank_the_worst_and_are_paginated(open_report, record):
    section = open_report(record).locator("#training")

    def get_ious(group):
        section.get_by_role("button", name=group).click()
        captions = section.locator("figure:last-child figcaption").all_text_contents()
        return [float(caption.split()[-1]) for caption in captions]

    assert min(get_ious("Best")) > max(worst := get_ious("Worst"))
    assert len(get_ious("Show more")) == 2 * len(worst)


def test_heading_sorts_the_classes_in_both_directions(open_report, record):
    page = open_report(
        replace(record, metrics=record.metrics | {"ap": {"cat": 9.0, "dog": None, "owl": 10.0}})
    )
    for expected in ["owl", "cat", "dog"], ["dog", "cat", "owl"]:
        page.get_by_role("button", name="AP", exact=True).click()
        assert page.locator("#classes tbody th").all_text_contents() == expected


def test_markup_in_names_is_rendered_as_text(open_report, tmp_path):
    text = " ".join(MARKUP_NAMES)
    record = make_record(*make_dataset(tmp_path, MARKUP_NAMES, 15, prefix=text))
    page = open_report(replace(record, title=f"</title>{text}", backbone=text, warnings=[text]))
    assert page.evaluate("window.broken") is None
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    assert page.locator("h1, dd, p.warning").all_text_contents()[:2] == [f"</title>{text}", text]
    assert page.locator("#classes tbody th").all_text_contents() == list(MARKUP_NAMES)
    for label, name in enumerate(MARKUP_NAMES):
        page.select_option("#filter", str(label))
        assert page.locator(".card h3").first.text_content() == name
        assert page.locator(".card .name").first.text_content().startswith(text)


@pytest.mark.parametrize(("classes", "rounds", "has_boxes"), [(1, 0, True), (1, 2, False), (200, 4, True)])
def test_page_fits_mobile_and_desktop_viewports(open_report, tmp_path, classes, rounds, has_boxes):
    names = [f"{label}{'long' * 20}" for label in range(classes)]
    page = open_report(make_record(*make_dataset(tmp_path, names, 3 * classes), rounds, has_boxes))
    assert page.locator("#training .card").first.locator("figure").count() == (4 if rounds else 1)
    for width in 380, 900, 1280:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
