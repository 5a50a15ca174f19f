"""Downloads of pretrained weights into the user directory."""

from pathlib import Path

from seld_data.errors import SeldError
from seld_data.storage.files import get_user_directory


def download_file(url: str, sha256: str, advice: str) -> Path:
    """Return the local copy of `url`, downloading it first if it is absent or its hash differs from `sha256`.

    `advice` ends the error message, and says how to supply the file without a network.
    """
    import pooch

    try:
        return Path(pooch.retrieve(url, sha256, url.rpartition("/")[2], get_user_directory(), progressbar=True))
    except ValueError:
        raise SeldError(f"The download of {url} does not have the SHA-256 hash {sha256}. {advice}") from None
    except OSError as error:  # the base class of the errors of requests
        raise SeldError(
            f"Cannot download {url} to {get_user_directory()} ({type(error).__name__}). "
            f"Check the network connection. {advice}"
        ) from None
