import os

from yoloship import cache
from yoloship.cache import CacheFile


def test_inputs_that_only_run_together_alike_get_different_files():
    lists = (["ab", "c"], ["a", "bc"], [b"ab", b"c"], ["abc"], [1], ["1"])

    assert len({CacheFile("test", inputs).path for inputs in lists}) == len(lists)


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))

    CacheFile("test", ["plan"]).write(b"kernels")

    assert CacheFile("test", ["plan"]).read() == b""
    assert "made anew each time" in caplog.text


def test_the_cache_keeps_a_bounded_number_of_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_FILES", 2)
    files = [CacheFile("test", [index]) for index in range(4)]

    for index, file in enumerate(files):
        file.write(b"kernels")
        os.utime(file.path, (index, index))

    assert [file.read() for file in files] == [b"", b"", b"kernels", b"kernels"]
