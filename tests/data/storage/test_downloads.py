import functools
import hashlib
import http.server
import threading

import pytest

from seld_data.errors import SeldError
from seld_data.storage.downloads import download_file
from seld_data.storage.files import get_user_directory


def test_download_is_verified_and_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "tiny.pth").write_bytes(b"weights")
    sha256 = hashlib.sha256(b"weights").hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/tiny.pth"
        with pytest.raises(SeldError, match=r"does not have the SHA-256 hash.* Advice\."):
            download_file(url, "0" * 64, "Advice.")
        with pytest.raises(SeldError, match=r"Cannot download.* Advice\."):
            download_file(url + "x", sha256, "Advice.")
        assert not list(get_user_directory().iterdir())
        path = download_file(url, sha256, "Advice.")
        server.shutdown()
    assert download_file(url, sha256, "Advice.").read_bytes() == path.read_bytes() == b"weights"

    path.write_bytes(b"corrupt")
    with pytest.raises(SeldError, match="Check the network connection"):
        download_file(url, sha256, "Advice.")
