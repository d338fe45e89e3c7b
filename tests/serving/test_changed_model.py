"""`cp other.gguf m.gguf` and its kin, under `ktray serve`."""

import shutil

import openai
import pytest

from tests.cluster.test_changed_weights import with_other_weights
from tests.support.server import Server, complete, get_json, wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow


def test_only_the_model_that_was_deployed_ever_answers(tmp_path):
    model = tiny_model("qwen3", "gguf-f16")
    path, other = shutil.copy(model.path, tmp_path / "m.gguf"), with_other_weights(model.path, tmp_path / "other.gguf")
    (short,), (long,) = varied_requests(model, 1, 20, 20), varied_requests(model, 1, 20, 4000)

    def refuses(cause):
        wait_until(lambda: cause in str(server.health()), 300)
        with pytest.raises(openai.InternalServerError, match=cause):
            complete(server.client, short)

    with Server(path, "--device", "cpu") as server:
        expected = complete(server.wait_until_ready().client, long)

        streams = Streams(server, [long]).in_decode()
        shutil.copyfile(other, path)
        with pytest.raises(openai.APIError, match=r"m\.gguf was overwritten"):
            streams.result()
        assert streams.tokens[0] == expected[: len(streams.tokens[0])]
        refuses("differs from the model that this deployment first loaded")
        assert "restart the server" in server.output

        shutil.copyfile(model.path, path)
        wait_until(lambda: get_json(f"{server.url}/health")[0] == 200, 300)
        assert complete(server.client, short) == expected[:20]

        # A rename leaves the engine's weights as they are, but a new router would read the other model's tokenizer.
        other.rename(path)
        assert complete(server.client, short) == expected[:20]
        server.processes("ServeReplica:ktray:Router")[0].kill()
        refuses("the router and the engine have read different versions")
