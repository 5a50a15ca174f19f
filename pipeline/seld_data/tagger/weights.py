"""The location of the tagger's weights."""

from pathlib import Path

from seld_data.storage.downloads import download_file

TAGGER_URL = "https://github.com/fschmid56/EfficientAT/releases/download/v0.0.1/mn10_as_mAP_471.pt"
TAGGER_SHA256 = "0bd7dc2443af498c289a2e739f02ebb515d6aa3fd3ab9db539c86123ae368a4e"


def find_tagger_weights(custom_path: Path | None) -> Path:
    """Return `custom_path`, or else the file of EfficientAT's release, which is downloaded once."""
    advice = 'Alternatively, copy that file from another machine and pass it as `tagger_weights="FILE"`.'
    return custom_path or download_file(TAGGER_URL, TAGGER_SHA256, advice)
