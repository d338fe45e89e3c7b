"""The HTTP layer as a Serve deployment."""

from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from ktray.api.app import create_app
from ktray.api.service import Defaults
from ktray.chat.codec import load_codec
from ktray.cluster.engine_deployment import EngineHandle
from ktray.cluster.reporter import Reporter
from ktray.settings import Settings
from ktray.weights.locate import locate_model


class Router:
    def __init__(self, settings: Settings, report: Reporter, engine: DeploymentHandle[Any]) -> None:
        with report.starting("the router"):
            codec = load_codec(locate_model(settings.model, weights=False), settings)
            self._app = create_app(EngineHandle(engine), codec, settings.served_name, Defaults.of(settings))

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Built in the replica, so that the app is never pickled."""
        return self._app


RouterDeployment = serve.ingress()(Router)
