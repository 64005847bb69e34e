"""Sending workers the Gymnasium ids that only this process has registered, for factories that use them."""

import contextlib
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Mapping

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

_REGISTERED_ON_IMPORT = ("gymnasium.", "ale_py.")


def portable(spec: EnvSpec) -> EnvSpec:
    """The spec, with an entry point that does not depend on which script is `__main__`."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec


def export_ids() -> dict[str, bytes]:
    """Pickle each spec separately, so that an unpicklable one, which may never be used, does not block the others."""
    exported = {}
    for name, spec in gymnasium.registry.items():
        module = spec.entry_point if isinstance(spec.entry_point, str) else getattr(spec.entry_point, "__module__", "")
        if not module.startswith(_REGISTERED_ON_IMPORT):
            with contextlib.suppress(Exception):
                exported[name] = cloudpickle.dumps(portable(spec))
    return exported


def import_ids(exported: Mapping[str, bytes]) -> None:
    for name in exported.keys() - gymnasium.registry.keys():
        _allow_registering_again()
        with contextlib.suppress(Exception):
            gymnasium.registry.setdefault(name, pickle.loads(exported[name]))


@functools.cache
def _allow_registering_again() -> None:
    """Silence the warning from a package that registers its ids again when an entry point imports it."""
    warnings.filterwarnings("ignore", ".*Overriding environment")
