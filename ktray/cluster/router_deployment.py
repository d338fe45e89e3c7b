"""The HTTP layer as a Serve deployment."""

import logging
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from ktray.api.access import KEY_VARIABLE, ApiKey
from ktray.api.app import create_app, drain
from ktray.api.errors import logger
from ktray.api.ledger import request_logger
from ktray.api.models import ServedModel
from ktray.chat.codec import load_codec
from ktray.cluster.engine_handle import EngineHandle
from ktray.cluster.environment import is_loopback
from ktray.cluster.fingerprint import Fingerprint
from ktray.cluster.reporter import Reporter
from ktray.messages.progress import Note
from ktray.settings import Settings
from ktray.weights.locate import locate_model


class Router:
    def __init__(
        self,
        models: Sequence[Settings],
        key: ApiKey | None,
        report: Reporter,
        engines: Sequence[DeploymentHandle[Any]],
        fingerprints: Sequence[Fingerprint],
    ) -> None:
        for each in (logger, request_logger):
            each.addHandler(_AsNotes(report))
        request_logger.setLevel(logging.INFO)
        request_logger.propagate = False
        with report.starting("the router"):
            key, served = key or ApiKey.find(None, models[0].api_key_file), []
            for settings, engine, fingerprint in zip(models, engines, fingerprints, strict=True):
                codec = load_codec(locate_model(settings.model, weights=False), settings)
                served.append(ServedModel(EngineHandle(engine, settings, fingerprint), codec, settings))
            self._app = create_app(served, key)
        client = _get_global_client()
        if client and not key and not is_loopback(host := client.http_config.host or ""):
            logger.warning(f"anyone who can reach {host} may use this server, as it has no API key; set {KEY_VARIABLE}")

    async def drain(self) -> None:
        await drain(self._app)

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Built in the replica, so that the app is never pickled."""
        return self._app


class _AsNotes(logging.Handler):
    def __init__(self, report: Reporter) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.capitalize()}: " * (record.levelno > logging.INFO)
        self._report(Note(level + self.format(record)))


RouterDeployment = serve.ingress()(Router)
