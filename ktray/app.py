"""The Serve application: `import_path: ktray.app:build`."""

from typing import Any

from ray import serve

from ktray.cluster.application import bind_application
from ktray.cluster.reporter import Reporter
from ktray.settings import parse_models


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the options in docs/options.md. This may run on any node, so it looks at no hardware."""
    return bind_application(parse_models(args), Reporter())
