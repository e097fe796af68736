"""`minite serve`."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from minite.cli.common import Device
from minite.cli.sampling import ModelName, RecipeName
from minite.serve.address import listen
from minite.support.errors import InputError
from minite.support.terminal import printable


def serve(
    model: ModelName,
    recipe: RecipeName = None,
    host: Annotated[str, Option(help="Any but a loopback address needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="MINITE_API_KEY", help="What clients must send. Default: MINITE_API_KEY."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's id in requests. Default: --model.")
    ] = None,
    allow_weight_updates: Annotated[
        bool, Option("--allow-weight-updates", help="Let clients load weights from this machine.")
    ] = False,
    max_queue: Annotated[int, Option(min=1, help="The most unfinished answers.")] = 4096,
    max_batch: Annotated[int, Option(min=1, help="The most answers decoded at once.")] = 512,
    cache_tokens: Annotated[
        int | None, Option(min=2, help="Size of the KV cache. Default: it grows with the load.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Serve a model over OpenAI's, vLLM's and SGLang's HTTP routes, with exact tokens."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise InputError("serving needs starlette and uvicorn: pip install 'minite[serve]'")
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise InputError("--api-key is empty, or starts or ends with a space")
    with listen(host, port, has_key=bool(api_key)) as listener:
        from minite.serve.app import create_server
        from minite.serve.service import Service

        sizes = {"max_batch": max_batch, "cache_tokens": cache_tokens}
        service = Service(model, recipe, device, name=name, max_queue=max_queue, **sizes)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(service.driver.engine.model.describe(), file=sys.stderr)
        print(printable(f"serving {service.name} at {url}"), file=sys.stderr, flush=True)
        with suppress(KeyboardInterrupt):
            create_server(service, api_key, allow_weight_updates).run([listener])
