import numpy as np
import pytest

from yoloship import Detections, annotate
from yoloship.media import draw


def drawn(name="cat", box=(20, 40, 60, 70), shape=(80, 200)):
    pixels = np.full((*shape, 3), 50, np.uint8)
    pixels.flags.writeable = False
    found = Detections(np.float32([box]), np.float32([0.5]), np.int32([0]), (name,), *shape[::-1])
    return annotate(pixels, found), draw.draw(pixels, found)


def test_a_box_is_outlined_where_it_lies_with_its_label_above():
    canvas, picture = drawn()
    changed = (canvas != 50).any(axis=2)

    outline = np.zeros((40, 200), bool)
    outline[:30, 20:60] = True
    outline[1:29, 21:59] = False
    assert (changed[40:] == outline).all()
    assert changed[30:40, 20:50].all()
    assert (canvas[30:40, 20:50].max(axis=2) < 100).any()  # ink
    assert (np.asarray(picture) == canvas[..., ::-1]).all()


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2), (40, 40)])
@pytest.mark.parametrize("name", ["", "two\nlines", "long" * 500])
def test_labels_fit_any_image(shape, name):
    canvas, _ = drawn(name, (shape[1] - 1, shape[0] - 1, shape[1], shape[0]), shape)

    assert canvas.shape == (*shape, 3)
    assert (canvas[-1, -1] != 50).any()


def test_accented_and_cyrillic_names_are_drawn_with_their_own_letters():
    if not draw._is_installed("DejaVuSans.ttf"):
        pytest.skip("needs the DejaVu fonts")

    canvases = [drawn(name)[0].tobytes() for name in ("kéz", "köz", "кот", "дом", "#0")]

    assert len(set(canvases)) == 5


def test_a_name_that_no_font_has_is_drawn_as_its_number_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(draw, "SYSTEM_FONTS", ("absent.ttf", "DejaVuSans.ttf"))

    assert (drawn("猫科")[0] == drawn("#0")[0]).all()
    assert caplog.text.count("No font here has the letters of '猫科'") == 1
