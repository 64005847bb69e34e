"""Creates a repository on the Hub, or replaces the run in one, with a single commit."""

import contextlib
import fnmatch
import logging
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors, utils

from asyncrl.config.command_settings import PushSettings
from asyncrl.core import log
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.push.contents import write_contents
from asyncrl.experiments.push.model_card import VIDEO
from asyncrl.runner.monitoring.display import PlainDisplay
from asyncrl.runs import hub
from asyncrl.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


@log.routed_to(lambda level, text: PlainDisplay().show(text))
def push(run: str, repo: str, settings: PushSettings) -> None:
    """Nothing is created on the Hub until every file is ready."""
    api = HfApi()
    existing = _look_up(api, repo)
    old_files = {file.rfilename for file in existing.siblings or ()} if existing else set()
    if old_files - _IN_A_NEW_REPOSITORY and not _holds_a_run(api, repo, old_files):
        raise SettingsError(f"{repo} holds something other than an asyncrl run. Give --repo a new name.")
    with tempfile.TemporaryDirectory(prefix="asyncrl-push-") as folder:
        scores = write_contents(run, settings, RunFolder(Path(folder)))
        files = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
        stale = _matching(old_files, *hub.RUN_FILES, VIDEO) - files.keys()
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(files)),
            *map(CommitOperationDelete, sorted(stale)),
        ]
        with hub.explain_errors(repo):
            if not existing:
                api.create_repo(repo, private=not settings.public)
            api.create_commit(repo, operations, commit_message=f"Push the policy after {scores['steps']:,} steps")
    private = existing.private if existing else not settings.public
    logger.info(f"It scores {scores['mean']:.5g} over {scores['episodes']} episodes.")
    logger.info(f"Pushed to {api.endpoint}/{repo}, which is {'private' if private else 'public'}.")
    if private and settings.public:
        logger.info("--public is for a new repository. To publish this one, change its settings on the Hub.")
    logger.info(f"Any command that reads a run now takes hf://{repo}.")


def _look_up(api: HfApi, repo: str) -> ModelInfo | None:
    with hub.explain_errors(repo), contextlib.suppress(errors.RepositoryNotFoundError):
        return api.model_info(repo, timeout=hub.TIMEOUT_SEC)
    return None


def _holds_a_run(api: HfApi, repo: str, files: set[str]) -> bool:
    if "config.json" not in files or not _matching(files, *hub.CHECKPOINTS):
        return False
    with hub.explain_errors(repo), utils.disable_progress_bars():
        config = Path(api.hf_hub_download(repo, "config.json"))
    try:
        return bool(RunFolder(config.parent).read_record())
    except SettingsError:
        return False


def _matching(names: set[str], *patterns: str) -> set[str]:
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
