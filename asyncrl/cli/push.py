"""The `push` command."""

from typing import Any

from asyncrl.cli.command import Command
from asyncrl.config.command_settings import PushSettings
from asyncrl.config.fields import build
from asyncrl.core.errors import SettingsError, require_extra
from asyncrl.core.plugins import load_plugin
from asyncrl.runs.hub import check_repo_name


def _push(run: str, flags: dict[str, Any]) -> None:
    load_plugin(flags)
    settings = build(PushSettings, flags)
    if not settings.repo:
        raise SettingsError("Name the repository to push to, as in --repo USER/NAME.")
    check_repo_name(settings.repo, "--repo USER/NAME")
    require_extra("huggingface_hub", "hub", "push")
    from asyncrl.experiments.push.uploading import push

    push(run, settings.repo, settings)


COMMAND = Command(
    "push",
    "Upload a policy to the Hugging Face Hub, with its settings, a video and a model card that has its score. RUN is a "
    "run's folder.",
    (PushSettings,),
    _push,
    takes="RUN",
)
