"""Starting a server. The model stays in the thread that calls, and HTTP gets a thread of its own."""

import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import uvicorn

from macft.errors import MacftError, first_line
from macft.inference.loading import load_engine
from macft.inference.runner import Runner
from macft.notices import say
from macft.recipe import Machine
from macft.serving.guard import Guard, is_loopback
from macft.serving.models import BASE, open_sources
from macft.serving.routes import make_app
from macft.serving.worker import Worker

KEY = "MACFT_API_KEY"


def serve(names: Sequence[str], base: str | None, host: str, port: int, machine: Machine, data: dict[str, Any]) -> None:
    """Until it is interrupted."""
    key = os.environ.get(KEY, "").strip() or None
    with _bound(host, port, has_key=bool(key)) as listener:
        sources = open_sources(names, base)
        first, *others = given = [source for name, source in sources.items() if name != BASE] or [sources[BASE]]
        with closing(load_engine(first, machine, others)) as engine:
            by_source = {id(source): Runner(source, machine, data, engine) for source in sources.values()}
            writes = any(source.has_lm_head for source in given)
            worker = Worker(engine, {name: by_source[id(source)] for name, source in sources.items()}, writes)
            address, port = listener.getsockname()[:2]
            with _answering(Guard(make_app(worker), key, is_loopback(address)), listener) as thread:
                say(f"Serving {', '.join(sources)} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
                while thread.is_alive():
                    worker.take_a_turn()


@contextmanager
def _bound(host: str, port: int, has_key: bool) -> Iterator[socket.socket]:
    """Before the model loads, so that a port in use is refused at once. Nobody can connect yet."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise MacftError(f"Cannot listen on {host[:80]}: {first_line(error)}.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not has_key and not is_loopback(str(address[0])):
        raise MacftError(f"On {address[0]}, other machines can reach the server, so it needs a key. Set {KEY}.")
    with socket.socket(family, kind, protocol) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        try:
            listener.bind(address)
        except OSError as error:
            raise MacftError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
            ) from None
        yield listener


@contextmanager
def _answering(app: Guard, listener: socket.socket) -> Iterator[threading.Thread]:
    settings = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, log_level="error", proxy_headers=False)
    server = uvicorn.Server(settings)
    listener.listen()
    thread = threading.Thread(target=server.run, args=([listener],), name="macft-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # It would log each request that is cut short.
        server.should_exit = server.force_exit = True
        thread.join()
