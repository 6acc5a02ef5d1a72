"""The Hugging Face cache, where each of a model's files is a link.

REPOSITORY/snapshots/REVISION/FILE leads to REPOSITORY/blobs/HASH. That may in turn lead to a store
that all the repositories share, in the folder `blobs` beside them.
"""

import os
from pathlib import Path


def cached_beside(model: Path, file: Path) -> Path | None:
    """The file's real path, if it and the model are blobs of the same repository."""
    repository = _repository(model)
    if repository is None or _repository(file) != repository:
        return None
    real = Path(os.path.realpath(file))
    own = real.parent == repository / "blobs" or real.parent.parent == repository.parent / "blobs"
    return real if own else None


def _repository(link: Path) -> Path | None:
    if not link.is_symlink():
        return None
    folder = link.parent.resolve()
    blobs = Path(os.path.realpath((folder / link.readlink()).parent))
    inside = blobs.name == "blobs" and folder.is_relative_to(blobs.parent / "snapshots")
    return blobs.parent if inside else None
