"""Starting a server. The model stays in the calling thread, and HTTP gets a thread of its own."""

import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import uvicorn
from starlette.types import ASGIApp

from macft.adapters.source import Source
from macft.errors import MacftError, first_line
from macft.inference.loading import load_engine
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.models.sentence_modules.caveats import say_if_run_otherwise_than_intended
from macft.models.sentence_modules.modules import DOCUMENT, QUERY
from macft.notices import notice, said_once, say
from macft.recipe import Machine
from macft.serving.access import Access, is_loopback
from macft.serving.guard import Guard
from macft.serving.routes import make_app
from macft.serving.sources import BASE_ID, open_sources
from macft.serving.worker import Worker

API_KEY_VARIABLE = "MACFT_API_KEY"


def serve(
    names: Sequence[str],
    base: str | None,
    host: str,
    port: int,
    access: Access,
    machine: Machine,
    data_settings: JsonObject,
) -> None:
    """Serves the named runs, adapters or models until the process is interrupted."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    with _bound_socket(host, port, has_api_key=bool(api_key)) as listener:
        sources = open_sources(names, base)
        _say_what_embeddings_need(sources)
        # The engine is planned for the sources that the user named. The base needs no memory of its own.
        named_sources = [source for model_id, source in sources.items() if model_id != BASE_ID]
        if not named_sources:
            named_sources = [sources[BASE_ID]]

        with closing(load_engine(named_sources[0], machine, named_sources[1:])) as engine:
            # A plain model has two ids, its folder's name and `base`, which share one session.
            sessions_by_source = {
                id(source): InferenceSession(source, machine, data_settings, engine) for source in sources.values()
            }
            sessions = {model_id: sessions_by_source[id(source)] for model_id, source in sources.items()}
            has_lm_head = any(source.has_lm_head for source in named_sources)
            worker = Worker(engine, sessions, has_lm_head=has_lm_head)

            address, bound_port = listener.getsockname()[:2]
            takes_images = named_sources[0].model.spec.vision is not None
            app = Guard(make_app(worker), api_key, access if is_loopback(address) else None, takes_images=takes_images)
            with _http_thread(access.with_cors(app), listener) as thread:
                url_host = f"[{address}]" if ":" in address else address
                say(f"Serving {', '.join(sources)} at http://{url_host}:{bound_port}/v1")
                while thread.is_alive():
                    worker.take_a_turn()


def _say_what_embeddings_need(sources: dict[str, Source]) -> None:
    """Gives the notices that `macft embed` would. A request has no place for them."""
    with said_once():
        for source in sources.values():
            modules = source.metadata.sentence_modules
            if modules is None:
                continue
            say_if_run_otherwise_than_intended(source.model)
            if modules.needs_prompt_name:
                notice(
                    "An embedding model here has prompts for search, and a request's texts get none unless it sets "
                    f"prompt_name: {QUERY} or {DOCUMENT}. OpenAI's client takes that in extra_body."
                )


@contextmanager
def _bound_socket(host: str, port: int, *, has_api_key: bool) -> Iterator[socket.socket]:
    """Binds the port before the model loads, so that one in use is refused at once. Nobody can connect yet."""
    try:
        candidates = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise MacftError(f"Cannot listen on {host[:80]}: {first_line(error)}.") from None
    ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
    family, socket_type, protocol, _, address = (ipv4_candidates or candidates)[0]
    if not has_api_key and not is_loopback(str(address[0])):
        raise MacftError(
            f"Other machines can reach a server on {address[0]}, so it needs an API key. Set {API_KEY_VARIABLE}."
        )

    with socket.socket(family, socket_type, protocol) as listener:
        # On POSIX this lets a server restart at once. On Windows it would let two servers share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        try:
            listener.bind(address)
        except OSError as error:
            raise MacftError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
            ) from None
        yield listener


@contextmanager
def _http_thread(app: ASGIApp, listener: socket.socket) -> Iterator[threading.Thread]:
    """Runs Uvicorn in a new thread for as long as the block lasts."""
    config = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, log_level="error", proxy_headers=False)
    server = uvicorn.Server(config)
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns of each write to a client that has just hung up.
    listener.listen()
    thread = threading.Thread(target=server.run, args=([listener],), name="macft-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # It would log each request that is cut short.
        server.should_exit = True
        server.force_exit = True
        thread.join()
