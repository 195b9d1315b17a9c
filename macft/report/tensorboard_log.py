"""Logging to TensorBoard, with its own writer, which needs neither torch nor TensorFlow."""

import time
from typing import Any

from macft.errors import import_extra
from macft.runs.folder import RunFolder


def require_tensorboard() -> Any:
    return import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard", "tensorboard=true")


class TensorBoardLog:
    def __init__(self, run: RunFolder, done: int) -> None:
        folder = run.path / "tensorboard"
        before = set(folder.glob("*"))
        self._writer = require_tensorboard().EventFileWriter(str(folder))
        run.add_logs(*(f"{folder.name}/{path.name}" for path in set(folder.glob("*")) - before))
        from tensorboard.compat.proto import event_pb2, summary_pb2

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        # This tells TensorBoard to forget the steps that a resumed run takes again.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=done + 1, session_log=restart))

    def __call__(self, record: dict[str, Any]) -> None:
        values = [
            self._summary.Value(
                tag=f"valid/{key[6:]}" if key.startswith("valid_") else f"train/{key}", simple_value=value
            )
            for key, value in record.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._writer.add_event(
            self._event(wall_time=time.time(), step=record["step"], summary=self._summary(value=values))
        )

    def close(self) -> None:
        self._writer.close()
