"""Logs a run to TensorBoard with TensorBoard's own writer, which needs neither torch nor TensorFlow."""

import time
from types import ModuleType

from macft.errors import import_extra
from macft.json_types import JsonObject
from macft.runs.folder import RunFolder
from macft.runs.metrics_log import scalars_by_tag


def require_tensorboard() -> ModuleType:
    """Returns the module with TensorBoard's writer, or raises with the command that installs it."""
    return import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard", "tensorboard=true")


class TensorBoardLog:
    """A trainer callback that writes each line of metrics to tensorboard/ in the run folder."""

    def __init__(self, run_folder: RunFolder, completed_steps: int) -> None:
        log_folder = run_folder.path / "tensorboard"
        old_files = set(log_folder.glob("*"))
        self._writer = require_tensorboard().EventFileWriter(str(log_folder))
        new_files = set(log_folder.glob("*")) - old_files
        run_folder.add_logs(*(f"{log_folder.name}/{path.name}" for path in new_files))

        from tensorboard.compat.proto import event_pb2, summary_pb2

        self._event_class = event_pb2.Event
        self._summary_class = summary_pb2.Summary
        # This tells TensorBoard to forget the steps that a resumed run takes again.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(event_pb2.Event(wall_time=time.time(), step=completed_steps + 1, session_log=restart))

    def __call__(self, line: JsonObject) -> None:
        scalars = [
            self._summary_class.Value(tag=tag, simple_value=value) for tag, value in scalars_by_tag(line).items()
        ]
        summary = self._summary_class(value=scalars)
        self._writer.add_event(self._event_class(wall_time=time.time(), step=line["step"], summary=summary))

    def close(self) -> None:
        self._writer.close()
