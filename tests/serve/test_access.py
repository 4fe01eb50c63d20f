"""Who gets in."""

import logging

import pytest
from starlette.datastructures import Headers

from yoloship.errors import YoloshipError
from yoloship.serve.access import Access
from yoloship.serve.limits import RefusalError

KEY = "s3cret-0f-the-t3st"


def test_a_key_from_the_environment_guards_the_models_and_never_reaches_the_log(
    start, jpegs, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "httpx")
    caplog.handler.setLevel(logging.DEBUG)
    monkeypatch.setenv("YOLOSHIP_API_KEY", f"{KEY}\n")
    client = start()

    def status(headers, path="/detect"):
        return client.post(path, content=jpegs[0], headers=headers).status_code

    assert status({"Authorization": f"Bearer {KEY}"}) == status({"X-API-Key": KEY}) == 200
    assert status({"X-API-Key": KEY, "Host": "vision.example"}) == 200
    for wrong in ("Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", b"Bearer \xff"):
        assert status({"Authorization": wrong}) == 401
    assert status({}, f"/detect?key={KEY}") == status({}, "/v2/models/pets/infer") == 401
    for path in ("/models", "/metrics", "/v2", "/v2/models/pets", "/v2/models/pets/ready"):
        assert client.get(path).status_code == 401
    for path in ("/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"):
        assert client.get(path).status_code == 200
    assert "API key required" in caplog.text
    assert KEY not in caplog.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_without_a_key_other_sites_pages_are_refused(client, jpegs, headers, status):
    assert client.post("/detect", content=jpegs[0], headers=headers).status_code == status


def test_opting_out_admits_any_host_name_but_still_no_other_sites_page():
    access = Access("0.0.0.0", None, no_auth=True)

    access.check("/detect", Headers({"host": "vision.example", "origin": "https://vision.example"}))
    with pytest.raises(RefusalError, match="other sites"):
        access.check("/detect", Headers({"host": "vision.example", "origin": "https://a.example"}))


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.7"])
def test_an_address_beyond_loopback_needs_a_key_or_the_opt_out(address):
    with pytest.raises(YoloshipError, match=r"YOLOSHIP_API_KEY.*--no-auth"):
        Access(address, None, no_auth=False)
    assert str(Access(address, KEY, no_auth=False)) == "API key required"


@pytest.mark.parametrize(("key", "no_auth"), [("", False), ("clé-secrète", False), (KEY, True)])
def test_an_empty_unsendable_or_contradicted_key_is_refused_unprinted(key, no_auth):
    with pytest.raises(YoloshipError, match="API key") as error:
        Access("127.0.0.1", key, no_auth)
    assert not key or key not in str(error.value)
