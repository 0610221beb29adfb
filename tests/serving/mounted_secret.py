"""A stand-in for the kubelet's updates of a Secret's volume, with the same links and order."""

import shutil
import tempfile
from pathlib import Path


def write_secret(folder, keys):
    folder.mkdir(exist_ok=True)
    data, new = folder / "..data", Path(tempfile.mkdtemp(prefix="..", dir=folder))
    old = data.resolve() if data.exists() else None
    for key, value in keys.items():
        (new / key).write_text(value)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").replace(data)
    linked = {link.name for link in folder.iterdir() if not link.name.startswith("..")}
    for key in keys.keys() - linked:
        (folder / key).symlink_to(f"..data/{key}")
    for key in linked - keys.keys():
        (folder / key).unlink()
    if old:
        shutil.rmtree(old)
    return folder
