"""Reading what an offline wandb run has written."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_BYTES, HEADER_BYTES = 32768, 7
FINAL_FRAGMENTS = (1, 4)  # LevelDB's record types FULL and LAST


@dataclass
class OfflineRun:
    records: list

    def select(self, field):
        return [getattr(record, field) for record in self.records if record.HasField(field)]

    @property
    def identity(self):
        return self.select("run")[0]

    @property
    def history(self):
        return [parse_items(row.item) for row in self.select("history")]

    @property
    def summary(self):
        return parse_items(item for summary in self.select("summary") for item in summary.update)


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def iterate_records(path):
    data, offset, payload = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(data):
        if (remaining := BLOCK_BYTES - offset % BLOCK_BYTES) < HEADER_BYTES:
            offset += remaining
            continue
        _, length, record_type = struct.unpack_from("<IHB", data, offset)
        offset += HEADER_BYTES + length
        payload += data[offset - length : offset]
        if record_type in FINAL_FRAGMENTS:
            yield Record.FromString(payload)
            payload = b""


def read_offline_runs(directory):
    return [
        OfflineRun(list(iterate_records(path)))
        for path in sorted(Path(directory).glob("**/offline-run-*/*.wandb"))
    ]
