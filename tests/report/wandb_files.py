"""What the W&B client wrote offline. The format is a LevelDB log of protobuf records."""

import json
from pathlib import Path

_FILE_HEADER, _PIECE_HEADER, _BLOCK = 7, 7, 32768
_WHOLE, _LAST = 1, 4


def records(path):
    """The record that a killed run left half written is dropped."""
    from wandb.proto.wandb_internal_pb2 import Record

    pieces = []
    for kind, payload in _pieces(path.read_bytes()):
        pieces.append(payload)
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(b"".join(pieces))
            pieces = []


def run_files(run_folder):
    """One for each start of the run, oldest first."""
    return sorted(Path(run_folder).glob("wandb/offline-run-*/run-*.wandb"))


def run_info(path):
    """Has run_id, run_group, display_name, project and tags."""
    return _of_kind(path, "run")[0]


def config(path):
    updates = [run_info(path).config, *_of_kind(path, "config")]
    return _values(item for update in updates for item in update.update)


def history(path):
    return [_values(row.item) for row in _of_kind(path, "history")]


def summary(path):
    """What was set explicitly. The service adds the last value of each logged metric."""
    return _values(item for update in _of_kind(path, "summary") for item in update.update)


def exit_code(path):
    """None if the run never finished."""
    return next((record.exit_code for record in _of_kind(path, "exit")), None)


def cut_before_last_row(path):
    """As a kill between two of the client's flushes does. The log must fit in one block."""
    content = path.read_bytes()
    pieces = zip(_pieces(content), records(path), strict=True)
    rows = [payload for (_, payload), record in pieces if record.HasField("history")]
    path.write_bytes(content[: content.index(rows[-1]) - _PIECE_HEADER])


def _pieces(content):
    for start in range(0, len(content), _BLOCK):
        block = content[start or _FILE_HEADER : start + _BLOCK]
        while len(block) >= _PIECE_HEADER:  # anything shorter is padding
            end = _PIECE_HEADER + int.from_bytes(block[4:6], "little")  # after the checksum
            if end > len(block):
                return
            yield block[6], block[_PIECE_HEADER:end]
            block = block[end:]


def _of_kind(path, kind):
    return [getattr(record, kind) for record in records(path) if record.HasField(kind)]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
