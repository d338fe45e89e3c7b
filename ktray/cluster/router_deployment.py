"""The HTTP layer as a Serve deployment."""

import logging
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from ktray.api.access import KEY_VARIABLE, ApiKey
from ktray.api.app import create_app
from ktray.api.errors import logger
from ktray.chat.codec import load_codec
from ktray.cluster.engine_deployment import EngineHandle
from ktray.cluster.environment import is_loopback
from ktray.cluster.reporter import Reporter
from ktray.messages.progress import Note
from ktray.settings import Settings
from ktray.weights.locate import locate_model


class Router:
    def __init__(self, settings: Settings, key: ApiKey | None, report: Reporter, engine: DeploymentHandle[Any]) -> None:
        logger.addHandler(_AsNotes(report))
        with report.starting("the router"):
            key = key or ApiKey.find(None, settings.api_key_file)
            codec = load_codec(locate_model(settings.model, weights=False), settings)
            self._app = create_app(EngineHandle(engine), codec, settings, key)
        client = _get_global_client()
        if client and not key and not is_loopback(host := client.http_config.host or ""):
            logger.warning(f"anyone who can reach {host} may use this server, as it has no API key; set {KEY_VARIABLE}")

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Built in the replica, so that the app is never pickled."""
        return self._app


class _AsNotes(logging.Handler):
    def __init__(self, report: Reporter) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report(Note(f"{record.levelname.capitalize()}: {self.format(record)}"))


RouterDeployment = serve.ingress()(Router)
