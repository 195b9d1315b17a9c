"""An HTTP server with OpenAI's routes. Start reading at `server.py`.

A request passes `guard.py`, is parsed by `schemas.py`, and becomes one of the `jobs.py` in `routes.py`. The thread that
holds the model runs the job in `worker.py`, and `responses.py` puts the result into OpenAI's form.
"""
