"""A run's record: its settings as plain values, which config.json and every checkpoint hold."""

import json
from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.config.fields import coerce, defaults
from asyncrl.config.plain_values import encode_settings
from asyncrl.config.resume import RECORD_KEYS
from asyncrl.config.settings import Config, chosen
from asyncrl.core import plugins
from asyncrl.runs.format import FORMAT_VERSION

Record = dict[str, Any]


def make_record(config: Config, auto: list[str], task_source: str, run_id: str | None = None) -> Record:
    """`run_id` stays the same across resumes and moves. A run of format 1 has none."""
    record = {"format_version": FORMAT_VERSION, **encode_settings(chosen(config))}
    return json.loads(json.dumps(record | {"task_source": task_source, "run_id": run_id, "auto": auto}))


def recorded_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """The typed settings in a record. A setting that the record lacks takes its base default, never a tuned one."""
    plugins.require_registered(record, ALGORITHMS)
    return defaults(Config) | coerce(Config, {key: value for key, value in record.items() if key not in RECORD_KEYS})
