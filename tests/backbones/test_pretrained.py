from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from huggingface_hub import get_session

from micl.backbones.pretrained import create_timm_model
from micl.errors import InputError


def test_an_unknown_model_name_is_refused():
    with pytest.raises(InputError, match=r"timm has no model 'dino'.*backbone\.name"):
        create_timm_model("dino", pretrained=False)


def test_the_hub_client_connects_with_a_very_long_timeout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        response = get_session().head(f"http://127.0.0.1:{server.server_port}", timeout=1_500_000_000)
    assert response.status_code == 200
