"""Runs on the Hugging Face Hub, which are named `hf://USER/NAME`."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from os import PathLike
from pathlib import Path

from asyncrl.core.errors import SettingsError, require_extra

logger = logging.getLogger(__name__)

CHECKPOINTS = ("checkpoints/best.pt", "policies/*/checkpoints/best.pt")
RUN_FILES = ("config.json", "summary.json", "metrics.jsonl", *CHECKPOINTS)
"""All that is ever downloaded. These files hold data only."""
REMOVED = "<removed by push>"
"""What a pushed run has in place of a keyword argument that was a path, a URL or a credential."""
TIMEOUT_SEC = 30

_ADDRESS = re.compile(r"hf://?(.*)", re.DOTALL)  # a Path keeps only one of the slashes
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class HubUnreachable(SettingsError):
    """The Hub did not answer, as opposed to refusing."""


def is_on_hub(run: object) -> bool:
    return bool(_ADDRESS.fullmatch(str(run)))


def local_path(run: str | PathLike[str]) -> Path:
    """The path that a user means by a run. One on the Hub is first downloaded to huggingface_hub's cache."""
    if not (address := _ADDRESS.fullmatch(str(run))):
        return Path(run).expanduser()
    repo, _, revision = address[1].rstrip("/").partition("@")
    check_repo_name(repo, "hf://USER/NAME, or hf://USER/NAME@REVISION")
    require_extra("huggingface_hub", "hub", "A run on the Hub")
    folder = _download(repo, revision or None)
    if not any(path for pattern in CHECKPOINTS for path in folder.glob(pattern)):
        raise SettingsError(f"hf://{repo} is not an asyncrl run. Name a repository that `asyncrl push` wrote.")
    return folder


def check_repo_name(repo: str, form: str) -> None:
    part = r"\w(?:[\w.-]{0,94}\w)?"
    if not re.fullmatch(f"{part}/{part}", repo, re.ASCII) or re.search(r"--|\.\.|\.git$", repo):
        raise SettingsError(f"{repo!r} is not the name of a repository on the Hub. Write {form}.")


@contextmanager
def explain_errors(repo: str) -> Iterator[None]:
    """Turn the errors of huggingface_hub, and of the HTTP client under it, into ones that name the fix."""
    from huggingface_hub import constants, errors

    try:
        yield
    except SettingsError:
        raise
    except errors.RevisionNotFoundError:
        raise SettingsError(f"{repo} has no such revision. Name a branch, a tag or a commit, or none.") from None
    except Exception as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        cause = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
            text = f"The Hub has no repository {repo} that you may read. Check the name. If it is private, {_LOG_IN}."
        elif status in (401, 403):
            text = f"The Hub refused access to {repo}: {cause.rstrip('.')}. Check the name, and {_LOG_IN}."
        elif status and status < 500:
            text = f"The Hub refused a request for {repo}: {cause}"
        elif isinstance(error, OSError) and error.filename:
            text = f"Cannot use {error.filename}: {error.strerror}. HF_HOME sets where the Hub's files are kept."
        elif not (isinstance(error, OSError | JSONDecodeError) or type(error).__module__.startswith("httpx")):
            raise
        else:
            raise HubUnreachable(
                f"Cannot reach the Hub at {constants.ENDPOINT}: {cause.rstrip('.')}. "
                "Check the network and HF_ENDPOINT, and try again."
            ) from None
        raise SettingsError(text) from None


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import HfApi, errors, utils

    api, patterns = HfApi(), list(RUN_FILES)
    try:
        with explain_errors(repo), utils.disable_progress_bars():  # it would draw them for cached files too
            # The download alone would wait for an answer without a limit, and fall back on its cache in silence.
            api.model_info(repo, revision=revision, timeout=TIMEOUT_SEC)
            return Path(api.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except HubUnreachable as unreachable:
        try:
            cached = api.snapshot_download(repo, revision=revision, allow_patterns=patterns, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            raise unreachable from None
    logger.warning(f"The Hub cannot be reached. Using the copy of {repo} that was downloaded before.")
    return Path(cached)
