"""Downloads a model from the Hugging Face Hub, and explains the ways in which that fails."""

import os
from pathlib import Path

from huggingface_hub import HfApi, errors

from nextok.checkpoints.families import read_config
from nextok.checkpoints.files import SMALL_FILES, choose_entry, weight_files
from nextok.errors import NextokError

_TIMEOUT_SECONDS = 20


def download(name: str, revision: str, cache: Path) -> tuple[Path, set[str]]:
    """Fetch what the cache lacks. Returns the folder, and the small files that do not exist."""
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)

    def fetch(file: str, revision: str) -> Path:
        return Path(api.hf_hub_download(name, file, revision=revision, cache_dir=cache))

    try:
        # Unlike a download, this fails at once and with the true cause.
        commit = api.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS).sha or revision
        files = set(api.list_repo_files(name, revision=commit))
        if "config.json" not in files:
            raise NextokError(
                f"{name} has no config.json; choose a checkpoint in transformers' format."
            )
        snapshot = fetch("config.json", revision).parent  # also records the branch's commit
        family, config = read_config(snapshot)
        family.read_spec(config, ())  # refuse an unsupported model before the long wait
        entry = choose_entry(name, files, config.path)
        for file in SMALL_FILES:
            if file in files:
                fetch(file, snapshot.name)
        for path in weight_files(fetch(entry, snapshot.name)):
            fetch(path.name, snapshot.name)
    except NextokError:
        raise
    except Exception as error:  # which HTTP library's errors these are depends on the version
        raise NextokError(_explain(error, name, revision, api.endpoint, cache)) from error
    return snapshot, set(SMALL_FILES) - files


def _explain(error: BaseException, name: str, revision: str, hub: str, cache: Path) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.OfflineModeIsEnabled():
            return f"{name} is not fully cached and HF_HUB_OFFLINE is set; unset it to download."
        case errors.GatedRepoError():
            return (
                f"{name} is gated; accept its terms on its Hub page, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return (
                f"{name} has no revision {revision!r}; give one of its branches, tags or commits."
            )
        case errors.RemoteEntryNotFoundError():
            file = error.response.url.path.rpartition("/")[2]
            return f"{name} lacks its file {file} at {hub}; try another revision or mirror."
        case errors.HfHubHTTPError() if error.response.status_code == 403:
            return (
                f"{hub} refused access to {name} (403); "
                "check your token's permissions, and that your proxy or mirror allows this model."
            )
        case errors.HfHubHTTPError() if "Invalid credentials" in str(error.server_message):
            return f"{hub} rejected your token; run `hf auth login` or correct HF_TOKEN."
        # The Hub answers 401 for a missing model, so as not to reveal which private ones exist.
        case errors.HfHubHTTPError() if error.response.status_code in (401, 404):
            return (
                f"{name} is neither a folder nor a model at {hub}; "
                "check the spelling, or run `hf auth login` if it is private."
            )
        case errors.HFValidationError():
            return f"{name} is neither a folder nor a valid Hub name; check the spelling."
        case errors.HfHubHTTPError():
            return f"{hub} answered {error.response.status_code} for {name}; try again later."
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return (
                f"Cannot store {name} in {cache} ({error.strerror}); "
                "make room there, or set HF_HOME to another folder."
            )
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return (
        f"{name} is not a folder or fully cached, and cannot be downloaded from {hub} ({reason}); "
        "check the network, or set HF_ENDPOINT to a mirror."
    )
