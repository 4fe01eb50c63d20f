"""The pages, in headless Chromium."""

import io
import os
import shutil

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright

from tests.serve.support import NAMES, encoded

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
EDGES = """boxes => {
    const picture = document.getElementById("picture").getBoundingClientRect();
    return boxes.map(box => box.getBoundingClientRect()).map(box => [
        (box.left - picture.left) / picture.width, (box.top - picture.top) / picture.height,
        (box.right - picture.left) / picture.width, (box.bottom - picture.top) / picture.height,
    ]);
}"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Open a server's page. Script errors, dialogs and requests to other origins fail the test."""
    page, faults, requests, origins = browser.new_page(), [], [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: requests.append(request.url.removeprefix("blob:")))

    def visit(client, path="/"):
        origins.append(str(client.base_url.join("/")))
        page.goto(str(client.base_url.join(path)))
        return page

    yield visit
    page.close()
    assert not faults
    assert not [url for url in requests if not url.startswith(tuple(origins))]


def expect_boxes(page, found):
    assert len(found)
    expect(page.locator("#found .name")).to_have_text([found.names[i] for i in found.class_id])
    expect(page.locator("#picture")).to_be_visible()
    edges = page.locator(".box").evaluate_all(EDGES)[::-1]
    assert edges == [
        pytest.approx(box, abs=0.012) for box in found.xyxy / ([found.width, found.height] * 2)
    ]


def test_a_dropped_picture_shows_detectors_boxes_as_the_thresholds_move(
    visit, client, detector, jpegs
):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = encoded(Image.open(io.BytesIO(jpegs[0])).rotate(90, expand=True), "JPEG", exif=exif)
    page = visit(client)

    page.evaluate(DROP, ["photo.jpg", list(sideways)])
    expect_boxes(page, detector(sideways))
    assert page.evaluate("picture.naturalWidth") == 120

    page.locator("#conf").fill("0.5")
    stricter = detector(sideways, conf=0.5)
    assert len(stricter) < len(detector(sideways))
    expect_boxes(page, stricter)

    page.locator("#iou").fill("0.1")
    expect_boxes(page, fewer := detector(sideways, conf=0.5, iou=0.1))

    page.locator("#classes button").first.click()
    expect(page.locator(".box")).to_have_count(len(fewer[fewer.class_id != fewer.class_id[0]]))


def test_class_model_and_file_names_stay_text(visit, start, detector, jpegs):
    markup = "<img src=y onerror=alert(2)>?#"
    page = visit(start({markup: detector}))

    page.evaluate(DROP, [markup, list(jpegs[0])])
    page.locator("#conf").fill("0.01")

    expect(page.locator("#status")).to_contain_text(markup)
    expect(page.locator("#model")).to_have_text(markup)
    for place in ("#boxes", "#classes", "#found"):
        expect(page.locator(place)).to_contain_text(NAMES[1])

    page.evaluate(DROP, [markup, list(b"not a picture")])

    expect(page.locator("#error")).to_contain_text(f"{markup}: Not a JPEG")
    expect(page.locator(".box")).to_have_count(0)
    assert page.locator("main img").count() == 1


def test_the_page_asks_for_the_key_and_then_works(visit, start, detector, jpegs):
    page = visit(start(api_key="open+sesame%"))
    page.set_input_files("#file", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": jpegs[0]})

    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_have_text("That is not this server's key.")
    page.get_by_label("API key").fill("open+sesame%")
    page.keyboard.press("Enter")

    expect_boxes(page, detector(jpegs[0]))
    expect(page.locator("#unlock")).to_be_hidden()
    assert "sesame" not in page.url


def test_the_api_reference_lists_the_routes(visit, client):
    page = visit(client, "/docs")

    page.get_by_text("POST /detect").click()

    expect(page.locator("details[open]")).to_contain_text("class_conf")
    expect(page.get_by_text("POST /v2/models/{name}/infer")).to_be_visible()
