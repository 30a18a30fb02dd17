"""Downloads, from a server of the test's own that fails in the usual ways."""

import hashlib
import http.server
import io
import tarfile
import threading
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

from neurobust import InputError
from neurobust.data import CIFAR10
from neurobust.data.download import Download


@pytest.fixture
def site(data_root, monkeypatch):
    """Serves CIFAR-10's archive. Each request meets the next of `faults`, and `starts` notes what it asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib3.util.Retry.sleep", lambda *_: None)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.add(data_root / CIFAR10.folder, CIFAR10.folder)
    site = SimpleNamespace(body=packed.getvalue(), faults=[], starts=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = site.faults.pop(0) if site.faults else None
            site.starts.append(start := int(self.headers["Range"].removeprefix("bytes=").removesuffix("-")))
            if isinstance(fault, int) or start >= len(site.body):
                self.send_error(fault or 416)
            elif fault != "hangs up":
                body = site.body if fault == "ignores ranges" else site.body[start:]
                self.send_response(200 if fault == "ignores ranges" else 206)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body[: {"breaks off": 1000, "sends nothing": 0}.get(fault)])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{CIFAR10.archive.name}"
        monkeypatch.setattr(CIFAR10, "archive", Download(url, hashlib.md5(site.body).hexdigest()))
        yield site
        server.shutdown()


def test_missing_data_is_downloaded_and_half_unpacked_data_is_completed(site, data_root, tmp_path):
    expected = CIFAR10(data_root).contents.train.images
    assert_close(CIFAR10(tmp_path / "new").contents.train.images, expected)
    (tmp_path / "new" / CIFAR10.folder / "data_batch_3").unlink()
    assert_close(CIFAR10(tmp_path / "new").contents.train.images, expected)
    assert site.starts == [0]


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        ([503, "hangs up"], [0, 0, 0]),
        (["breaks off"] * 7, list(range(0, 8000, 1000))),
        (["breaks off", "sends nothing", "ignores ranges"], [0, 1000, 1000]),
    ],
)
def test_a_download_is_tried_again_from_where_it_stopped(faults, starts, site, tmp_path):
    site.faults += faults
    CIFAR10(tmp_path).prepare_data()
    assert ((tmp_path / CIFAR10.archive.name).read_bytes(), site.starts) == (site.body, starts)


@pytest.mark.parametrize("faults", [[404], [503] * 5, ["sends nothing"] * 5])
def test_the_next_run_goes_on_with_a_download_that_was_given_up(faults, site, tmp_path):
    site.faults += ["breaks off", *faults]
    with pytest.raises(InputError, match="Run this again"):
        CIFAR10(tmp_path).prepare_data()
    CIFAR10(tmp_path).prepare_data()
    assert site.starts == [0] + [1000] * (len(faults) + 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == [CIFAR10.folder, CIFAR10.archive.name]


def test_a_download_that_lacks_only_its_name_is_kept(site, tmp_path):
    (tmp_path / f"{CIFAR10.archive.name}.partial").write_bytes(site.body)
    CIFAR10(tmp_path).prepare_data()
    assert site.starts == [len(site.body)]


def test_a_damaged_download_is_not_kept(site, tmp_path):
    site.body = site.body[:-9] + bytes(9)
    with pytest.raises(InputError, match="arrived damaged"):
        CIFAR10(tmp_path).prepare_data()
    assert not list(tmp_path.iterdir())


def test_offline_no_request_is_sent(site, offline, tmp_path):
    with pytest.raises(InputError, match="no network in tests"):
        CIFAR10(tmp_path).prepare_data()
    assert site.starts == []
